site_name: celery-idem
theme: readthedocs
markdown_extensions: [tables, fenced_code, attr_list]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
nav:
  - index.md
  - quickstart.md
  - Write tasks:
      - howto/keys.md
      - howto/retries.md
      - howto/scheduling.md
      - howto/limits.md
      - howto/progress.md
      - howto/testing.md
  - Combine them:
      - howto/flows.md
      - howto/undo.md
      - howto/batches.md
      - howto/events.md
      - howto/workflows.md
  - Fit your project:
      - howto/transactions.md
      - howto/tenants.md
      - howto/async.md
      - howto/convert.md
      - howto/tracing.md
  - Run it:
      - howto/production.md
      - howto/operate.md
      - howto/upgrade.md
  - Explanation:
      - explanation/design.md
      - explanation/guarantees.md
      - explanation/states.md
      - explanation/speed.md
      - explanation/architecture.md
      - explanation/coming-from.md
  - Reference:
      - reference/glossary.md
      - reference/api.md
      - reference/settings.md
      - reference/cli.md
      - reference/dashboard.md
      - reference/signals.md
      - reference/checks.md
      - reference/calls.md
      - reference/flows.md
      - reference/celery.md
      - reference/stores.md
