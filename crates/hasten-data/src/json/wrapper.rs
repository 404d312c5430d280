//! Telling whether a file's first object is a record, wraps a list of records, or holds splits.

use std::cell::RefCell;
use std::fmt;
use std::io::{self, Read};

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::stream::JsonStream;
use crate::error::{ErrorKind, Result};
use crate::notice::NoticeKind;
use crate::source::{Source, extension};
use crate::splits;

const DEEPEST_LIST: usize = 3;
/// An object may have any number of keys, and memory must not grow with them.
const MOST_LISTS: usize = 1000;

/// Where the records are in a file that starts with an object.
pub(super) enum Content {
    /// Each line is a record.
    Lines,
    /// The file's objects are the records.
    Objects,
    /// The records are in the list whose `[` ends at `offset`.
    List { offset: usize },
}

/// Reads the first object without keeping it.
pub(super) fn survey(mut stream: JsonStream, source: &Source) -> Result<Content> {
    stream.peek()?;
    stream.start_value();
    let start = stream.place;
    let stream = RefCell::new(stream);
    let absent_columns = source.options.columns.iter().map(|column| column.to_lowercase()).collect();
    let mut outline = Outline { absent_columns, ..Outline::default() };
    let root = Surveyor { outline: &mut outline, stream: &stream, name: String::new(), depth: 0 };
    let outcome = root.deserialize(&mut serde_json::Deserializer::from_reader(SharedStream(&stream)));
    let mut stream = stream.into_inner();
    outcome.map_err(|error| stream.explain(error, start))?;

    let is_one_line = stream.place.line == start.line;
    let Some(next) = stream.peek()? else { return outline.choose(source, is_one_line) };
    source.refuse_split()?;
    let has_own_line = is_one_line && next != b',' && stream.place.line > start.line;
    Ok(if has_own_line { Content::Lines } else { Content::Objects })
}

struct List {
    /// The key, dotted where the list lies within further objects.
    name: String,
    is_top_level: bool,
    offset: usize,
    length: usize,
    items: Items,
}

/// What a list holds, going by its first item.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Items {
    /// Objects or lists.
    Records,
    /// The messages of one conversation.
    Messages,
    Scalars,
}

/// What the first pass learns of the object.
#[derive(Default)]
struct Outline {
    lists: Vec<List>,
    keys: usize,
    /// How many of the keys hold an object keyed by row number, as pandas writes a column.
    numbered_objects: usize,
    /// The columns that were asked for and that no key provides, in lower case.
    absent_columns: Vec<String>,
}

impl Outline {
    fn choose(&self, source: &Source, is_one_line: bool) -> Result<Content> {
        let all_names = names(&self.lists);
        if let Some(wanted) = &source.options.split
            && let Some(index) = splits::find_name(&all_names, wanted)
        {
            return Ok(Content::List { offset: self.lists[index].offset });
        }
        if self.holds_columns() {
            return Err(ErrorKind::JsonColumns);
        }

        let has_named_columns = !source.options.columns.is_empty() && self.absent_columns.is_empty();
        let is_conversation = self.top_level_lists().any(|list| list.items == Items::Messages);
        let candidates: Vec<_> = self.lists.iter().filter(|list| self.may_hold_records(list)).collect();
        if has_named_columns || is_conversation || candidates.is_empty() {
            source.refuse_split()?;
            return Ok(Content::Objects);
        }

        let names = names(candidates.iter().copied());
        if let Some(wanted) = &source.options.split
            && !source.split_by_files
        {
            let has_splits = names.len() > 1 || is_split(&names[0]);
            let wanted = wanted.clone();
            return Err(if has_splits {
                ErrorKind::NoSuchSplit { wanted, names }
            } else {
                ErrorKind::NoSplits { wanted }
            });
        }
        let is_named_lines = matches!(&*extension(&source.path), "jsonl" | "ndjson");
        if is_named_lines && is_one_line && self.top_level_lists().count() < self.keys {
            source.notice(NoticeKind::OneRecord { lists: names });
            return Ok(Content::Objects);
        }
        let [list] = candidates[..] else { return Err(ErrorKind::SeveralSplits { names }) };
        source.notice(NoticeKind::RecordsUnder { key: list.name.clone() });
        Ok(Content::List { offset: list.offset })
    }

    fn top_level_lists(&self) -> impl Iterator<Item = &List> {
        self.lists.iter().filter(|list| list.is_top_level)
    }

    /// A list of strings beside other keys is more likely a record's tags than a list of texts.
    fn may_hold_records(&self, list: &List) -> bool {
        match list.items {
            Items::Records => true,
            Items::Messages => false,
            Items::Scalars => is_split(&list.name) || (self.keys == 1 && list.is_top_level),
        }
    }

    fn holds_columns(&self) -> bool {
        let is_column = |list: &&List| list.items == Items::Scalars && list.length > 1 && !is_split(&list.name);
        let lengths: Vec<_> = self.top_level_lists().filter(is_column).map(|list| list.length).collect();
        let are_equal_lists = lengths.len() == self.keys && lengths.iter().all(|&length| length == lengths[0]);
        self.keys > 1 && (are_equal_lists || self.numbered_objects == self.keys)
    }
}

fn names<'a>(lists: impl IntoIterator<Item = &'a List>) -> Vec<String> {
    lists.into_iter().map(|list| list.name.clone()).collect()
}

fn is_split(dotted_name: &str) -> bool {
    dotted_name.split('.').any(|key| splits::named_in(key).is_some())
}

/// The parser reads through this, while the visitor looks at the stream's place.
struct SharedStream<'a>(&'a RefCell<JsonStream>);

impl Read for SharedStream<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        self.0.borrow_mut().read(target)
    }
}

/// Adds one value to the outline. The file's object has the depth 0.
struct Surveyor<'a> {
    outline: &'a mut Outline,
    stream: &'a RefCell<JsonStream>,
    name: String,
    depth: usize,
}

impl<'de> DeserializeSeed<'de> for Surveyor<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Surveyor<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any JSON value")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let mut is_first = true;
        while let Some(key) = map.next_key::<String>()? {
            self.stream.borrow_mut().start_value();
            if self.depth == 0 {
                let key = key.to_lowercase();
                self.outline.keys += 1;
                self.outline.absent_columns.retain(|column| *column != key && column.split('.').next() != Some(&key));
            }
            if self.depth == 1 && is_first && key == "0" {
                self.outline.numbered_objects += 1;
            }
            is_first = false;
            if self.depth == DEEPEST_LIST {
                map.next_value::<IgnoredAny>()?;
                continue;
            }
            let name = if self.depth == 0 { format!("{key:.200}") } else { format!("{}.{key:.200}", self.name) };
            map.next_value_seed(Surveyor { outline: self.outline, stream: self.stream, name, depth: self.depth + 1 })?;
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let offset = self.stream.borrow().place.offset;
        let first = items.next_element::<Value>()?;
        let mut length = usize::from(first.is_some());
        self.stream.borrow_mut().start_value();
        while length > 0 && items.next_element::<IgnoredAny>()?.is_some() {
            length += 1;
            self.stream.borrow_mut().start_value();
        }
        let items = match first {
            Some(Value::Object(fields)) if is_message(&fields) => Items::Messages,
            Some(Value::Object(_) | Value::Array(_)) => Items::Records,
            _ => Items::Scalars,
        };
        if self.outline.lists.len() < MOST_LISTS {
            self.outline.lists.push(List { name: self.name, is_top_level: self.depth == 1, offset, length, items });
        }
        Ok(())
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }
}

/// Whether the object is a message in OpenAI's form or in ShareGPT's.
fn is_message(fields: &crate::Record) -> bool {
    let has = |key| fields.contains_key(key);
    (has("role") && has("content")) || (has("from") && has("value"))
}
