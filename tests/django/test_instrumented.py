"""The store under OpenTelemetry's instrumentation of psycopg."""

import pytest

from celery_idem import find_jobs

from ..support import ledger

SENDER = """
from django.db import transaction
from opentelemetry.instrumentation.psycopg import PsycopgInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from tests.support.tasks import echo, ledger

spans, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(spans))
PsycopgInstrumentor().instrument(tracer_provider=provider, enable_commenter=True, skip_dep_check=True)
with provider.get_tracer("view").start_as_current_span("view"):
    echo.delay("secret sent")
    echo.delay_many((f"secret {number}",) for number in range(30))
    with transaction.atomic("postgres"):
        echo.delay("secret deferred")
    assert echo("secret called") == "secret called"
ledger.write("exported", [span.to_json() for span in spans.get_finished_spans()])
"""


@pytest.mark.stores("postgres")
def test_sends_work_with_the_commenter_and_no_span_has_an_argument(site):
    sender = site.python(SENDER)
    assert sender.wait(60) == 0, sender.output()
    (spans,) = ledger.values("exported")
    assert any("INSERT INTO" in span for span in spans)
    assert not [span for span in spans if "secret" in span]
    assert find_jobs().count() == 33
