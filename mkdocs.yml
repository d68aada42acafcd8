site_name: celery-idem
theme: readthedocs
markdown_extensions: [tables, fenced_code, attr_list]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
nav:
  - index.md
  - quickstart.md
  - How to:
      - howto/keys.md
      - howto/retries.md
      - howto/scheduling.md
      - howto/flows.md
      - howto/undo.md
      - howto/batches.md
      - howto/events.md
      - howto/workflows.md
      - howto/tenants.md
      - howto/limits.md
      - howto/transactions.md
      - howto/progress.md
      - howto/async.md
      - howto/testing.md
      - howto/convert.md
      - howto/celery.md
      - howto/tracing.md
      - howto/operate.md
      - howto/production.md
      - howto/upgrade.md
  - Explanation:
      - explanation/design.md
      - explanation/guarantees.md
      - explanation/states.md
      - explanation/speed.md
      - explanation/architecture.md
      - explanation/coming-from.md
  - Reference:
      - reference/api.md
      - reference/settings.md
      - reference/cli.md
      - reference/signals.md
      - reference/checks.md
