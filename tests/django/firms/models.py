from django_tenants.models import DomainMixin, TenantMixin


class Firm(TenantMixin): ...


class Domain(DomainMixin): ...
