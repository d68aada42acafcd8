"""The import of products, from the upload to the summary."""

from decimal import Decimal

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from shop import tasks
from shop.models import Product, Upload

HEADER = "sku,name,price,stock\n"
PLAIN = HEADER + "URN,Crème brûlée urn,1249.50,1500\n"


@pytest.fixture
def upload(admin_client):
    def upload(content, encoding="utf-8-sig", form=None):
        file = SimpleUploadedFile("products.csv", content.encode() if isinstance(content, str) else content)
        data = {"file": file, "encoding": encoding, "email": "staff@example.com"}
        return admin_client.post(form or admin_client.get("/imports/").url, data, follow=True)

    return upload


def test_one_summary_names_the_bad_rows_by_line(idem, upload, admin_client, mailoutbox):
    for task in (tasks.import_upload, tasks.import_row):
        idem.crash(task)
    page = upload(HEADER + 'A,"Two\nlines",1.50,3\n\nB,Pot,<i>ask</i>,3\nC,Cup,2,4\nA,Again,1,1\n')
    for _ in range(2):
        idem.drain()
        idem.advance(60)
    assert sorted(Product.objects.values_list("sku", flat=True)) == ["A", "C"]
    [mail] = mailoutbox
    assert mail.body.splitlines() == [
        "Imported 2 of 4 rows.",
        "Line 5: price '<i>ask</i>' is not a number.",
        "Line 7: sku 'A' is also on line 2.",
    ]
    assert "&lt;i&gt;ask" in admin_client.get(page.wsgi_request.path).text


def test_the_page_shows_progress(idem, upload, admin_client):
    page = upload(HEADER + "A,Mug,1,1\nB,Pot,1,1\nC,Cup,?,1\n")
    assert "0 of 3 rows" in page.text
    tasks.send_summary.pause()
    idem.drain()
    assert "3 of 3 rows" in admin_client.get(page.wsgi_request.path).text


def test_a_later_upload_of_the_same_file_counts_again(idem, upload, mailoutbox):
    upload(PLAIN)
    idem.drain()
    Product.objects.update(stock=0)
    upload(PLAIN)
    idem.drain()
    assert (Product.objects.get().stock, len(mailoutbox)) == (1500, 2)


def test_one_form_imports_each_file_once(upload, admin_client):
    form = admin_client.get("/imports/").url
    pages = [upload(content, form=form) for content in (PLAIN, PLAIN, HEADER + "A,Mug,1,1")]
    assert ["already sent" in page.text for page in pages] == [False, True, False]
    assert Upload.objects.count() == 2


def test_the_newer_upload_wins_although_the_older_runs_last(idem, upload):
    tasks.import_upload.pause()
    older = upload(HEADER + "A,Mug,1,1\nB,Pot,1,1").context["upload"]
    newer = upload(HEADER + "A,Mug,2,2").context["upload"]
    tasks.import_upload(newer.pk)  # A direct call passes the pause.
    idem.drain()
    tasks.import_upload.resume()
    idem.drain()
    assert dict(Product.objects.values_list("sku", "price")) == {"A": 2, "B": 1}
    older.refresh_from_db()
    assert "A later upload has set 1 of these products" in older.summary


def test_a_repeated_row_does_not_bring_back_stock_that_was_sold(idem, upload):
    done = upload(PLAIN).context["upload"]
    idem.drain()
    Product.objects.update(stock=0)
    tasks.import_row.run(done.pk, done.rows[0])
    assert Product.objects.get().stock == 0


@pytest.mark.parametrize("other", ['"9,50"', "9.50"])
def test_a_row_does_not_change_how_others_are_read(idem, upload, mailoutbox, other):
    upload(HEADER + f'A,Mug,{other},1\nB,Urn,"1,200",1\nC,Pot,2.50,"1,200"')
    idem.drain()
    assert set(Product.objects.values_list("sku", "price", "stock")) == {("A", 9.5, 1), ("C", 2.5, 1200)}
    assert "Line 3: price '1,200' could be 1.2 or 1200" in mailoutbox[0].body


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_file_is_read_in_the_chosen_encoding(idem, upload, encoding):
    upload(PLAIN.encode(encoding), encoding)
    idem.drain()
    assert Product.objects.get().name == "Crème brûlée urn"


def test_a_file_name_cannot_add_a_mail_header(idem, upload, mailoutbox):
    upload(PLAIN)
    Upload.objects.update(name="a.csv\nBcc: other@example.com")
    idem.drain()
    assert mailoutbox[0].message()["Bcc"] is None


def test_only_staff_may_import(client):
    assert client.get(client.get("/imports/").url).url.startswith("/admin/login/")


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace("\n", "\r"),
        "Price list\n\n Stock ,SKU,Note,Name,Price,,\n1500,URN,,Crème brûlée urn,1249.500,,\n,,,,,,\n",
        'sku,name,price,stock\nURN,Crème brûlée urn,"€1,249.50","1,500"',
        "sep=;\nsku;name;price;stock\nURN;Crème brûlée urn;1.249,50 €;1.500\n",
        "sku;name;price;stock\nURN;Crème\xa0brûlée urn;1\xa0249,5;1 500\n",
    ],
)
def test_files_as_spreadsheets_save_them(idem, upload, content):
    upload(content)
    idem.drain()
    products = Product.objects.values_list("sku", "name", "price", "stock")
    assert list(products) == [("URN", "Crème brûlée urn", Decimal("1249.50"), 1500)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("A,Mug,1.200,3", "price '1.200' could be 1.2 or 1200"),
        ("A,Mug,9,50,3", "it has 5 cells for 4 columns"),
        ("A,Mug,9,50,", "it has 5 cells for 4 columns"),
        ("A,Mug,9.50,1.000", "stock '1.000' could be 1 or 1000"),
        ('A,"Mug,1,1\nB,Pot 12",2,2', "looks like further rows"),
        ("A,Mug,$9.50,3", "price '$9.50' is not a number"),
        ("A,Mug,NaN,3", "price 'NaN' is not a number"),
        ("A,Mug,9.5055,3", "no more than 2 decimal places"),
        ("A,Mug,9.50,2.5", "stock '2.5' is not a whole number"),
        ("A,Mug,9.50,-1", "greater than or equal to 0"),
        ("A,Mug", "it has no price and no stock"),
        ("A,\x1b[31mMug,9.50,3", "name '\\x1b[31mMug' has a control character"),
    ],
)
def test_a_doubtful_row_is_reported_and_not_guessed(idem, upload, mailoutbox, row, message):
    upload(HEADER + row)
    idem.drain()
    assert message in mailoutbox[0].body
    assert not Product.objects.exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sku,name,price\nA,Mug,1\n", "No line names the columns"),
        ("sku,name,price,stock,price\nA,Mug,1,1,2\n", "two columns named price"),
        (HEADER, "no products"),
        (HEADER + 'A,"Mug,1,1\nB,Pot,1,1\n', "Line 2 cannot be read"),
        (PLAIN + "sku,name,stock,price\nA,Mug,1,2\n", "Line 3 is a second header"),
        (PLAIN.encode() + "A,Café,1,1".encode("cp1252"), "not in this encoding"),
        (b"", "file is empty"),
        ("".encode("utf-8-sig"), "file is empty"),
        (" \r\n", "file is empty"),
    ],
)
def test_an_unusable_file_is_refused_at_once(upload, content, message):
    assert message in upload(content).text
    assert not Upload.objects.exists()
