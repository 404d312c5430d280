use super::*;

const CLEAN: &str = "fr,en\nété,summer\noui,yes\n";

#[test]
fn untidy_tables_give_the_clean_result() {
    for content in [
        CLEAN.to_owned(),
        CLEAN.replace(',', ", "),
        CLEAN.replace('\n', ",\r\n"),
        CLEAN.replace('\n', "\n,\n\n"),
        format!("My pairs\n\n{CLEAN}"),
        format!("Summary,\n{CLEAN}"),
        format!("Pairs, May 2024\n\n{CLEAN}"),
        "\"fr\", \"en\"\n\"été\", \"summer\"\n\"oui\", \"yes\"".to_owned(),
        "\"fr\",\"en\"\n\"été\",summer\nfr,en\noui,\"yes\"".to_owned(),
    ] {
        for separator in [",", ";", "\t", "|"] {
            let content = content.replace(',', separator);
            for asked in ["", "FR en"] {
                read("rows.csv", &content, asked).gives(&pairs());
                read("rows.csv", format!("sep={separator}\n{content}"), asked).gives(&pairs());
            }
            read("rows.txt", &content, "fr en").gives(&pairs());
        }
    }
    read("rows.csv", format!("My pairs\n{CLEAN}"), "").says("title of 1 row above line 2");
}

#[test]
fn named_columns_find_a_header_below_anything() {
    for title in ["Exported by,me\n", "Details,Values\n", "a\nb\nc\nd\n", "\"An open quote\n"] {
        read("rows.csv", format!("{title}{CLEAN}"), "fr EN").gives(&pairs()).says("has a title");
    }
    read("rows.csv", "Text,\ntext,label\na,b\n", "text").gives(&json!([{"text": "a", "label": "b"}]));
}

#[test]
fn a_header_may_leave_columns_unnamed() {
    read("rows.csv", ",text\n0,a\n", "").gives(&json!([{"1": "0", "text": "a"}]));
    read("rows.csv", "fr,,en\na,b,c\n", "").gives(&json!([{"fr": "a", "2": "b", "en": "c"}]));
    read("rows.csv", "fr,en\nété,summer,\noui,yes,\n", "").gives(&pairs());
}

#[test]
fn two_separators_that_fit_alike_need_the_option() {
    let content = "Oui, bien.\tYes\nNon, merci.\tNo\n";
    read("rows.csv", content, "1 2").refused("could have `,` or a tab");
    for (name, asked) in [("rows.csv", "1 2 delimiter=tab"), ("rows.tsv", "1 2")] {
        assert_eq!(read(name, content, asked).rows[1], json!({"1": "Non, merci.", "2": "No"}));
    }
    read("rows.txt", CLEAN.replace(',', "^"), "delimiter=^").gives(&pairs());
}

#[test]
fn ragged_rows_are_errors_however_many_they_are() {
    read("rows.csv", "fr,en\na\nb\nc\n", "").has_problem(0, "line 2 has 1 cell, but the table has 2 columns");
    read("rows.csv", "fr,en\na,b,c\nd,e,f\n", "fr en").has_problem(0, "line 2 has 3 cells");
}

#[test]
fn a_row_of_totals_is_pointed_out() {
    let rows = "text,score\na,0.1\nb,0.2\nc,3\n";
    read("rows.csv", format!("{rows}Total,3.3\n"), "").says("ends with line 5, whose `score` is the sum");
    for content in [format!("{rows}d,3.3\ne,1\n"), "text,label\na,1\nb,1\nc,0\nd,2\n".to_owned()] {
        assert_eq!(read("rows.csv", content, "").notices, "");
    }
}

#[test]
fn a_table_without_a_header_has_numbered_columns() {
    let rows = json!([{"1": "été", "2": "summer"}, {"1": "oui", "2": "yes"}]);
    let content = "été\tsummer\noui\tyes\n";
    read("rows.tsv", content, "1 2").gives(&rows).says("without a header");
    read("rows.txt", content, "header=false").gives(&rows);
    read("rows.csv", CLEAN, "1 2").says("Its first row is `fr`, `en`");
    read("rows.csv", CLEAN, "1 2 header=true").gives(&rows);
    read("rows.tsv", format!("My pairs\n{content}"), "1 2").gives(&rows).says("has a title");
    read("rows.csv", "a,\nb,c\n", "1 2").gives(&json!([{"1": "a", "2": ""}, {"1": "b", "2": "c"}]));
    read("rows.csv", "0,1\nwhy,1\n", "0 1").gives(&json!([{"0": "why", "1": "1"}]));
    read("rows.csv", "0,1\n1,1\n", "1 2").gives(&json!([{"1": "0", "2": "1"}, {"1": "1", "2": "1"}]));
}

#[test]
fn a_table_may_have_one_column() {
    read("rows.csv", "text\na, b\n\"c, d\"\n", "").gives(&json!([{"text": "a, b"}, {"text": "c, d"}]));
    read("rows.csv", "text\na, b\nc, d\n", "text").gives(&json!([{"text": "a, b"}, {"text": "c, d"}]));
}

#[test]
fn a_cell_may_span_lines() {
    for separator in [",", "\t"] {
        let content = "fr,en\r\n\"a\r\n\"\"b\"\"\",\"c\r\n\r\nd\"\r\nshort\r\ne,f".replace(',', separator);
        let rows = read("rows.csv", content, "").has_problem(1, "line 6 has 1 cell,").rows;
        assert_eq!([&rows[0], &rows[2]], [&json!({"fr": "a\n\"b\"", "en": "c\n\nd"}), &json!({"fr": "e", "en": "f"})]);
    }
}

#[test]
fn a_stray_quote_swallows_no_rows() {
    let rows = json!([{"fr": "\"a", "en": "\"b"}, {"fr": "c\"", "en": "\"d\" e"}]);
    read("rows.tsv", "fr\ten\n\"a\t\"b\nc\"\t\"d\" e\n", "").gives(&rows);
    read("rows.tsv", "fr\ten\na\t\"b\nc\td\"\n", "")
        .gives(&json!([{"fr": "a", "en": "\"b"}, {"fr": "c", "en": "d\""}]));
    read("rows.tsv", "fr\ten\na\t\"if b:\n\tc\"\n", "").gives(&json!([{"fr": "a", "en": "if b:\n\tc"}]));
    let outcome = read("rows.csv", "fr,en\n\"a,b\noui,yes\n", "").has_problem(0, "line 2 opens a quote");
    assert_eq!(outcome.rows[1], pairs()[1]);
    read("rows.csv", "\"fr,en\na,b\nc,d\n", "").refused("line 1 opens a quote");
    read("rows.csv", "fr,en\n\"a\" b,c\n", "").has_problem(0, "line 2 has a stray quote");
    read("rows.tsv", "fr\ten\n\"a\tb\"\n", "").gives(&json!([{"fr": "\"a", "en": "b\""}]));
}

const STRAY: &str = "text,label\n\"a tall shelf,furniture\na red chair,furniture\na desk lamp,lighting\n\
    a screen of 5\",devices\na phone,phones\n";

#[test]
fn stray_quotes_that_pair_up_around_rows_are_named() {
    for content in [STRAY.to_owned(), STRAY.replace(',', ";"), STRAY.replace(',', ", "), STRAY.replace('\n', "\r\n")] {
        let outcome = read("rows.csv", content, "").has_problem(0, "line 2 opens a quote that closes only on line 5");
        assert_eq!(outcome.rows[3], json!({"text": "a screen of 5\"", "label": "devices"}));
    }
    read("rows.csv", "id,text\n1,\"a\n2,b\"\n", "").has_problem(0, "line 2 opens a quote");
    read("rows.csv", "text\n\"a\nb\"\n", "").says("a quote on line 2 that closes on line 3");
}

#[test]
fn a_file_that_quotes_other_cells_is_trusted_and_prose_is_not_doubted() {
    let outcome = read("rows.csv", STRAY.replacen("text", "\"text\"", 1), "");
    assert_eq!(outcome.rows.as_array().unwrap().len(), 2);
    outcome.says("a quote on line 2 that closes on line 5");
    for text in ["Well, yes\nand no", "Dear Bob,\nthanks"] {
        let outcome = read("rows.csv", format!("text,label\n\"{text}\",a\n"), "");
        assert_eq!(outcome.gives(&json!([{"text": text, "label": "a"}])).notices, "");
    }
}

#[test]
fn the_lines_of_a_long_cell_do_not_shape_the_table() {
    let text = format!("Well, yes\n{}and no", "one, two, three\n".repeat(200));
    read("rows.csv", format!("text,label\n\"{text}\",a\n"), "").gives(&json!([{"text": text, "label": "a"}]));
}

#[test]
fn each_guess_is_reported() {
    read("rows.csv", CLEAN.replace(',', ";"), "").says("with `;` between its cells");
    read("rows", CLEAN.replace(',', "\t"), "").says("with a tab between its cells");
    read("rows.csv", "text\na, b\n", "").says("one column");
    read("rows.dat", "One line.\nAnother, longer.\n", "").says("plain text");
    read("rows.tsv", "fr\ten\na\tb\n\"c\" d\te\n", "").says("quotes on line 3 that enclose no cell");
    read("rows.tsv", "fr\ten\na\t\"b\nc\td\"\n", "").says("quotes on line 2 that enclose no cell");
    for (name, content) in [("rows.csv", CLEAN), ("rows.tsv", "fr\ten\n5\"\tb\n"), ("rows.txt", "One line.\n")] {
        assert_eq!(read(name, content, "").notices, "");
    }
}

#[test]
fn a_repeated_name_loses_no_column() {
    let content = " text ,text,label\na,b,1\n";
    read("rows.csv", content, "").gives(&json!([{"text": "a", "text_2": "b", "label": "1"}])).says("`text_2`");
    read("rows.csv", content, "text").refused("several columns named `text`");
}
