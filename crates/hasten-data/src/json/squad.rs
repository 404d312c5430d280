//! SQuAD's nesting: articles hold paragraphs, which hold questions.

use serde_json::Value;

use super::parse;
use crate::{Record, RowError};

pub(super) type Questions = Box<dyn Iterator<Item = Result<Record, RowError>> + Send>;

pub(super) fn is_article(record: &Record) -> bool {
    let paragraphs = record.get("paragraphs").and_then(Value::as_array);
    paragraphs.is_some_and(|paragraphs| paragraphs.iter().all(|paragraph| paragraph["qas"].is_array()))
}

pub(super) fn questions(mut article: Record) -> Questions {
    let title = article.remove("title");
    Box::new(items(article.remove("paragraphs")).flat_map(move |mut paragraph| {
        let title = title.clone();
        let context = paragraph.get_mut("context").map(Value::take);
        items(paragraph.get_mut("qas").map(Value::take)).map(move |question| {
            let mut question = parse::object(question)?;
            let leading = [
                ("id", question.shift_remove("id")),
                ("title", title.clone()),
                ("context", context.clone()),
                ("question", question.shift_remove("question")),
            ];
            Ok(leading.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).chain(question).collect())
        })
    }))
}

fn items(list: Option<Value>) -> std::vec::IntoIter<Value> {
    match list {
        Some(Value::Array(items)) => items.into_iter(),
        _ => Vec::new().into_iter(),
    }
}
