//! Examples of fixed token ids, which suit every tiny checkpoint and need no tokenizer.

use hasten_models::{Example, Label, Model};

/// Examples of many lengths, with a class or a value where the model is a classifier. The committed curves depend on
/// their ids.
pub(crate) fn examples(model: &Model, count: usize) -> Vec<Example> {
    let classifier_bias =
        model.parameters().all().filter(|parameter| parameter.name().starts_with("classifier")).last();
    let num_labels = classifier_bias.map(|bias| bias.shape()[0]);
    let example = |row: u32| {
        let source = token_ids(row * 11, 1 + row * 17 % 41);
        let target = token_ids(row * 5 + 3, 1 + row * 7 % 19);
        match num_labels {
            None => Example::new(source, target),
            Some(1) => Example::labelled(source, target, Label::Value((row % 2) as f32)),
            Some(_) => Example::labelled(source, target, Label::Class(row % 2)),
        }
    };
    (0..count as u32).map(example).collect()
}

fn token_ids(first: u32, length: u32) -> Vec<u32> {
    (0..length).map(|position| 4 + (first + position * position * 7) % 120).collect()
}
