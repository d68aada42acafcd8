"""What a customer and a member of staff fill in."""

from uuid import uuid4

from django import forms

from . import catalogue
from .models import Product


class CheckoutForm(forms.Form):
    token = forms.UUIDField(initial=uuid4, widget=forms.HiddenInput)  # Makes a double click one order.
    email = forms.EmailField(max_length=254)
    product = forms.ModelChoiceField(Product.objects.order_by("name"), to_field_name="sku")
    quantity = forms.IntegerField(initial=1, min_value=1, max_value=100)


class UploadForm(forms.Form):
    file = forms.FileField(help_text="CSV with the columns sku, name, price (in euros) and stock.")
    email = forms.EmailField(max_length=254, help_text="Where the summary goes.")

    def clean_file(self):
        file = self.cleaned_data["file"]
        self.rows = catalogue.read(file.read())
        return file
