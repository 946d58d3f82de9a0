import json


def test_a_stray_quote_swallows_no_row(read):
    text = 'Part,Size,Price\n"Big pipe,5,6\nNut,1,2\n"Bolt, long" ,3,4\n"Two\nlines",7,8\n'
    rows, [(place, why)] = read("a.csv", text)
    assert [row.text for row in rows] == [
        'Part: "Big pipe | Size: 5 | Price: 6',
        "Part: Nut | Size: 1 | Price: 2",
        "Part: Bolt, long | Size: 3 | Price: 4",
        "Part: Two lines | Size: 7 | Price: 8",
    ]
    assert place == "a.csv, row 2" and "quote" in why


def test_a_long_cell_is_read(read):
    [row], skipped = read("a.csv", f"Name,Text\na,{'x' * 200_000}")
    assert (row.text, skipped) == (f"Name: a | Text: {'x' * 200_000}", [])


def test_a_long_key_gives_a_title_of_its_end(read):
    [section], _ = read("a.json", json.dumps({"k" * 1000 + "end": {"a": 1}}))
    assert section.title == "…" + "k" * 296 + "end"


def test_lists_inside_a_list_stay_apart(read):
    assert read("a.json", '{"ranges": [[1, 2], [3, 4]]}')[0][0].text == "ranges: (1; 2); (3; 4)"


def test_names_under_a_merged_cell_that_was_saved_as_csv_name_the_columns(read):
    [row], _ = read("a.csv", "Details,,Values\nCity,Name,Amount\nMadrid,Ada,205.5\n")
    assert row.text == "Details City: Madrid | Name: Ada | Values Amount: 205.5"
