"""What a customer and a member of staff fill in."""

from decimal import Decimal

from django import forms

from . import catalogue
from .models import Product


def offers():
    """Each choice carries the price that the buyer saw, so it is refused once an import has changed that price."""
    products = Product.objects.order_by("name")
    return [("", "Choose one"), *((f"{each.sku}@{each.price}", f"{each}, €{each.price}") for each in products)]


class CheckoutForm(forms.Form):
    email = forms.EmailField(max_length=254)
    offer = forms.ChoiceField(
        label="Product", choices=offers, error_messages={"invalid_choice": "That offer has changed. Choose again."}
    )
    quantity = forms.IntegerField(initial=1, min_value=1, max_value=100)
    method = forms.ChoiceField(
        label="Pay by", choices=[("card", "Card"), ("transfer", "Bank transfer")], required=False
    )

    def clean_offer(self):
        sku, price = self.cleaned_data["offer"].rsplit("@", 1)
        return Product.objects.get(sku=sku), Decimal(price)


class UploadForm(forms.Form):
    file = forms.FileField(help_text="CSV with the columns sku, name, price (in euros) and stock.")
    encoding = forms.ChoiceField(choices=catalogue.ENCODINGS)
    email = forms.EmailField(max_length=254, help_text="Where the summary goes.")

    def clean(self):
        if not self.errors:
            self.cleaned_data["rows"] = catalogue.read(self.cleaned_data["file"].read(), self.cleaned_data["encoding"])
