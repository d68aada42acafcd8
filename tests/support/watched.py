"""Switches on, in the process that imports it, what people watch tasks with. All of it reports to the ledger."""

import sentry_sdk
from celery import signals
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport

from celery_idem.runtime.current import running

from . import ledger


class Exporter(SpanExporter):
    def export(self, spans):
        for span in spans:
            id = span.attributes.get("messaging.message.id")
            ledger.write("span", span.name, id=id, trace=span.context.trace_id, ok=span.status.is_ok)
        return SpanExportResult.SUCCESS


class Recorder(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            what = event.get("message") or event["exception"]["values"][-1]["type"]
            id, trace = event.get("tags", {}).get("celery_task_id"), event["contexts"]["trace"]["trace_id"]
            ledger.write("sentry", what, id=id, trace=trace)


provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(Exporter()))
trace.set_tracer_provider(provider)
CeleryInstrumentor().instrument()
sentry_sdk.init(
    "http://key@localhost/1",
    transport=Recorder,
    traces_sample_rate=1,
    default_integrations=False,
    integrations=[CeleryIntegration()],
)


@signals.task_prerun.connect
@signals.task_success.connect
@signals.task_retry.connect
@signals.task_failure.connect
@signals.task_postrun.connect
def on_signal(signal, sender, **_):
    run = running.get()  # The jobs of one message have one lease token.
    ledger.write("signal", signal.name, id=sender.request.id, task=sender.name, lease=run and run.job.token)
