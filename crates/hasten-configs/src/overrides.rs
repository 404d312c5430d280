//! Overrides as OmegaConf takes them: `optimizer.lr=1e-4` sets a key, and `~optimizer.fused` removes one.

use serde_json::{Map, Value};

const DEEPEST_KEY: usize = 16;

pub(crate) fn apply(config: &mut Value, assignment: &str) -> Result<(), String> {
    if let Some(key) = assignment.strip_prefix('~') {
        let key = key.split_once('=').map_or(key, |(key, _)| key);
        return remove(config, key).ok_or_else(|| format!("`{assignment}`: the config has no such key to remove."));
    }
    let Some((key, text)) = assignment.split_once('=') else {
        return Err(format!("`{assignment}` is neither a flag nor key=value. Quote a value that has spaces."));
    };
    let Some(place) = place_for(config, &key.replace('-', "_")) else {
        return Err(format!("`{assignment}`: the config has no place for that key. Check its dots and indices."));
    };
    let value = parse_value(text);
    // In torchtune, `optimizer=torch.optim.SGD` names another class, and keeps the arguments.
    match place.get_mut("_component_") {
        Some(component) if value.is_string() => *component = value,
        _ => *place = value,
    }
    Ok(())
}

pub(crate) fn assigned_key(assignment: &str) -> Option<String> {
    assignment.split_once('=').map(|(key, _)| key.replace('-', "_"))
}

fn parse_value(text: &str) -> Value {
    let options = serde_saphyr::options! { strict_booleans: true };
    match serde_saphyr::from_str_with_options(text, options) {
        _ if text == "None" => Value::Null,
        // A number stays as it was typed, because `1.10` may be a folder's name.
        Ok(Value::Number(_)) | Err(_) => text.into(),
        Ok(value) => value,
    }
}

/// Makes the mappings on the way that are missing.
fn place_for<'a>(config: &'a mut Value, key: &str) -> Option<&'a mut Value> {
    if key.split('.').count() > DEEPEST_KEY {
        return None;
    }
    let mut place = config;
    for step in key.split('.') {
        if place.is_null() {
            *place = Map::new().into();
        }
        place = match place {
            Value::Object(fields) if !step.is_empty() => fields.entry(step).or_insert(Value::Null),
            Value::Array(items) => items.get_mut(step.parse::<usize>().ok()?)?,
            _ => return None,
        };
    }
    Some(place)
}

fn remove(config: &mut Value, key: &str) -> Option<()> {
    let (parent, name) = match key.rsplit_once('.') {
        Some((parent, name)) => (config.pointer_mut(&pointer(parent))?, name),
        None => (config, key),
    };
    parent.as_object_mut()?.shift_remove(name).map(drop)
}

/// A dotted key as a JSON pointer.
pub(crate) fn pointer(key: &str) -> String {
    format!("/{}", key.replace('.', "/"))
}
