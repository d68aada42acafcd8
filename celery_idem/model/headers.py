"""Which headers of a call are the project's own. docs/howto/tenants.md lists those that are not."""

import re
from collections.abc import Mapping
from fnmatch import translate
from typing import Any

from . import codec
from .specs import JobSpec

ALIAS = "celery_idem_message"  # The id of the Celery message that made a job.
PROPERTIES = "celery_idem_properties"  # Options of the send that a broker would have carried, such as `app_id`.

# Names are compared in lower case, with "-" for "_".
CELERY = (
    "argsrepr kwargsrepr shadow ignore-result root-id parent-id stamped-headers stamps headers compression redelivered "
    "periodic-task-name celery-* x-death x-first-death-* x-last-death-* x-delivery-count x-acquired-count "
    "replaced-task-nesting"
)
TRACING = (
    "traceparent tracestate baggage b3 x-b3-* uber-trace-id uberctx-* ot-* sentry-* x-datadog-* newrelic elasticapm "
    "elastic-apm-* x-instana-* x-amzn-trace-id x-cloud-trace-context scout-* *request-id *correlation-id *trace-id "
    "*span-id *django-structlog*"
)
_is_listed = re.compile("|".join(map(translate, f"{CELERY} {TRACING}".split()))).match


def differing(one: str, other: str) -> list[str]:
    """The project's headers that two stored sets do not agree on."""
    if one == other:
        return []
    first, second = (own(codec.loads(text or "{}")) for text in (one, other))
    return sorted(name for name in first.keys() | second.keys() if first.get(name) != second.get(name))


def has_own(spec: JobSpec) -> bool:
    return bool(differing(spec.headers, "")) or any(map(has_own, spec.steps))


def own(headers: Mapping[str, Any]) -> dict[str, Any]:
    stamps = headers.get("stamped_headers") or ()
    return {k: v for k, v in headers.items() if k not in stamps and not _is_listed(str(k).lower().replace("_", "-"))}
