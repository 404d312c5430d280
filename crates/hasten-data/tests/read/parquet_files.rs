use std::sync::Arc;

use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use super::*;

/// Two row groups of one row each.
pub(super) fn example() -> Vec<u8> {
    let schema = "message rows {
        required group translation { required binary fr (UTF8); }
        required group tags (LIST) { repeated group list { required binary element; } }
    }";
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, Arc::default()).unwrap();
    for word in ["été", "oui"] {
        let mut group = writer.next_row_group().unwrap();
        for (values, levels) in [(vec![word], None), (vec!["a", "b"], Some((&[1, 1][..], &[0, 1][..])))] {
            let values: Vec<_> = values.into_iter().map(ByteArray::from).collect();
            let (definition, repetition) = levels.unzip();
            let mut column = group.next_column().unwrap().unwrap();
            column.typed::<ByteArrayType>().write_batch(&values, definition, repetition).unwrap();
            column.close().unwrap();
        }
        group.close().unwrap();
    }
    writer.into_inner().unwrap()
}

#[test]
fn lists_and_structs_become_json() {
    let rows = json!(["été", "oui"].map(|word| json!({"translation": {"fr": word}, "tags": ["a", "b"]})));
    read("rows.bin", example(), "").gives(&rows);
    read("rows.parquet.gz", gzip(example()), "").gives(&rows);
    read("rows.parquet", &example()[..100], "").refused("damaged or unsupported Parquet");
}
