//! Telling whether a file's first object is a record, wraps a list of records, or holds splits.

use std::io;

use super::scanner::Scanner;
use crate::error::{bad_data, listed};
use crate::source::Source;
use crate::splits;

const WRAPPER_KEYS: &[&str] = &["data", "records", "rows", "items", "examples", "instances", "samples", "dataset"];
const RECORD_KEYS: &[&str] =
    &["messages", "conversations", "conversation", "prompt", "completion", "text", "translation", "output", "question"];
const DEEPEST_LIST: usize = 3;
const MOST_LISTS: usize = 1000;

struct List {
    /// Dotted where the list lies within further objects.
    name: String,
    depth: usize,
    offset: usize,
    length: usize,
    first_sign: Option<u8>,
    /// Its first item has a `role` or a `from`, so the list is one conversation.
    holds_turns: bool,
}

impl List {
    fn key(&self) -> &str {
        self.name.rsplit('.').next().unwrap_or_default()
    }

    fn is_split(&self) -> bool {
        self.name.split('.').any(|key| splits::named_in(key).is_some())
    }

    fn is_wrapped(&self) -> bool {
        WRAPPER_KEYS.contains(&&*self.key().to_lowercase())
    }

    fn is_nested(&self) -> bool {
        matches!(self.first_sign, Some(b'{' | b'['))
    }

    fn may_hold_records(&self) -> bool {
        !self.holds_turns && (self.is_nested() || self.is_split() || self.is_wrapped())
    }
}

#[derive(Default)]
struct Survey {
    lists: Vec<List>,
    keys: usize,
    has_record_key: bool,
    /// Objects keyed by row number, as pandas writes a column.
    numbered: usize,
}

impl Survey {
    fn object(&mut self, scanner: &mut Scanner, prefix: &str, depth: usize, hints: &[String]) -> io::Result<()> {
        scanner.expect(b'{')?;
        let mut is_first = true;
        while scanner.has_item(is_first, b'}')? {
            if scanner.peek_sign()? != Some(b'"') {
                return Err(scanner.unexpected("a key in double quotes"));
            }
            let key = String::from_utf8_lossy(scanner.value()?);
            let key = serde_json::from_str::<String>(&key).unwrap_or_else(|_| key.into_owned());
            scanner.expect(b':')?;
            let sign = scanner.peek_sign()?;
            if depth == 1 {
                let is_hinted = hints.iter().any(|hint| hint.split('.').next().is_some_and(|root| root == key));
                self.keys += 1;
                self.has_record_key |= is_hinted || (sign != Some(b'[') && RECORD_KEYS.contains(&&*key));
            }
            self.numbered += usize::from(depth == 2 && is_first && key == "0");
            let name = format!("{prefix}{key:.200}");
            match sign {
                Some(b'[') => self.list(scanner, name, depth)?,
                Some(b'{') if depth < DEEPEST_LIST => self.object(scanner, &format!("{name}."), depth + 1, hints)?,
                _ => drop(scanner.value()?),
            }
            is_first = false;
        }
        Ok(())
    }

    fn list(&mut self, scanner: &mut Scanner, name: String, depth: usize) -> io::Result<()> {
        let offset = scanner.offset;
        scanner.expect(b'[')?;
        let mut list = List { name, depth, offset, length: 0, first_sign: scanner.peek_sign()?, holds_turns: false };
        while scanner.has_item(list.length == 0, b']')? {
            let item = scanner.value()?;
            if list.length == 0 && RECORD_KEYS.contains(&list.key()) {
                let first = serde_json::from_slice::<serde_json::Value>(item).unwrap_or_default();
                list.holds_turns = first.get("role").or(first.get("from")).is_some();
            }
            list.length += 1;
        }
        if self.lists.len() < MOST_LISTS {
            self.lists.push(list);
        }
        Ok(())
    }

    fn holds_columns(&self) -> bool {
        let is_column = |list: &&List| list.depth == 1 && !list.may_hold_records() && !list.holds_turns;
        let lengths: Vec<_> = self.lists.iter().filter(is_column).map(|list| list.length).collect();
        let of_lists = lengths.len() == self.keys && lengths.iter().all(|&length| length == lengths[0] && length > 1);
        self.keys > 1 && (of_lists || self.numbered == self.keys)
    }

    /// The lists that could be the data. None, if the object is itself a record.
    fn candidates(self, named_lines: bool) -> Vec<List> {
        // A wrapper may describe its records with keys that records have too.
        let wraps = |list: &List| list.is_nested() && (list.is_wrapped() || list.is_split()) && !named_lines;
        let is_record = (self.has_record_key && !self.lists.iter().any(wraps))
            || self.lists.iter().any(|list| list.holds_turns && list.depth == 1);
        let is_alone = |list: &List| self.keys == 1 && list.depth == 1 && !list.holds_turns;
        let mut lists = self.lists;
        lists.retain(|list| !is_record && (list.may_hold_records() || is_alone(list)));
        if lists.iter().any(List::is_split) {
            lists.retain(|list| list.is_split() || list.is_nested());
        } else if named_lines || lists.iter().any(List::is_wrapped) {
            lists.retain(List::is_wrapped);
        }
        lists
    }
}

/// Where the list of records starts. `None` if the file's objects are the records.
pub(super) fn find_list(mut scanner: Scanner, source: &Source) -> io::Result<Option<usize>> {
    let mut survey = Survey::default();
    survey.object(&mut scanner, "", 1, &source.options.columns)?;
    if scanner.peek_sign()?.is_some() {
        return source.refuse_split().map(|()| None);
    }
    if survey.holds_columns() {
        return Err(bad_data(
            "holds a key for each column, not a list of records. In pandas, save it with orient=\"records\".",
        ));
    }
    let lists = survey.candidates(super::is_named_lines(source));
    let names = listed(lists.iter().map(|list| &list.name));
    match (&lists[..], &source.options.split) {
        ([], _) => source.refuse_split().map(|()| None),
        ([list], split) if split.is_none() || source.split_by_files || !list.is_split() => {
            source.refuse_split()?;
            source.notice(format!("holds its records under `{}`.", list.name));
            Ok(Some(list.offset))
        }
        (_, None) => Err(bad_data(splits::needs_choice(&names))),
        (_, Some(split)) => {
            let exact = lists.iter().find(|list| list.name == *split);
            let alike: Vec<_> = lists.iter().filter(|list| list.key().eq_ignore_ascii_case(split)).collect();
            let list = exact.or(alike.first().copied().filter(|_| alike.len() == 1));
            list.map(|list| Some(list.offset)).ok_or_else(|| bad_data(splits::no_such_split(split, &names)))
        }
    }
}
