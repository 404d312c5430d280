//! A tokenizer from the files of a model that has no tokenizer.json.

use serde_json::{Value, json};
use tokenizers::processors::template::TemplateProcessing;

use super::definitions::{Definition, define, flag};
use super::family::Family;
use super::sources::{ADDED_TOKENS, LEGACY_MAP, Source, Sources};
use super::special_tokens::{self, EXTRA_KEYS, NUMBERED_KEY, SpecialTokens};
use super::spm_tokenizer::{SpmProcessor, SpmTokenizer};
use super::{Parts, guard, parse};
use crate::files::JsonObject;
use crate::{Error, Result};

/// `files` are those of [`Family::files`], in that order.
pub(super) fn convert(family: Family, files: &[&Source], sources: &Sources, config: &JsonObject) -> Result<Parts> {
    let mut config = complete_config(family, sources, config)?;
    let Definition { parts, special: implied } = define(family, files, &config)?;
    let listed = config.get(EXTRA_KEYS[0]).and_then(Value::as_array).into_iter().flatten().cloned();
    config.insert(EXTRA_KEYS[0].into(), listed.chain(implied).collect());
    let (inner, special) = guard(|| {
        let mut inner = parse(&serde_json::to_vec(&parts)?)?;
        let special = special_tokens::register(&mut inner, &config, &JsonObject::new())?;
        let misplaced = special_tokens::numbered(&config).find(|&(id, text)| inner.token_to_id(text) != Some(id));
        if let Some((id, text)) = misplaced {
            return Err(format!("the files beside it give {text} the id {id}, which does not fit it").into());
        }
        let processor = post_processor(family, &inner, &special, &config)?;
        inner.with_post_processor(Some(processor));
        Ok((inner, special))
    })
    .map_err(|problem| Error::malformed(&files[0].path, problem))?;
    let spm = match family {
        Family::Marian => Some(SpmTokenizer::Marian {
            source: Box::new(SpmProcessor::read(files[1])?),
            target: Box::new(SpmProcessor::read(files[2])?),
        }),
        Family::M2m100 => Some(SpmTokenizer::M2m100(Box::new(SpmProcessor::read(files[1])?))),
        _ => None,
    };
    Ok(Parts { inner, special, spm })
}

/// The config as a recent transformers would write it: with what the older files and the class's defaults say.
fn complete_config(family: Family, sources: &Sources, config: &JsonObject) -> Result<JsonObject> {
    let mut config = config.clone();
    let is_old = !config.contains_key(NUMBERED_KEY);
    if is_old {
        config.extend(sources.object(LEGACY_MAP)?);
    }
    for &(role, text) in family.special_tokens() {
        config
            .entry(role)
            .or_insert_with(|| json!({"content": text, "lstrip": family == Family::Nllb && role == "mask_token"}));
    }
    if is_old {
        let entry = |(text, id): (String, Value)| {
            let is_special = special_tokens::all_named(&config).any(|named| named == text);
            (id.to_string(), json!({"content": text, "special": is_special}))
        };
        let numbered = sources.object(ADDED_TOKENS)?.into_iter().map(entry).collect();
        config.insert(NUMBERED_KEY.into(), Value::Object(numbered));
    }
    Ok(config)
}

fn post_processor(
    family: Family,
    tokenizer: &tokenizers::Tokenizer,
    special: &SpecialTokens,
    config: &JsonObject,
) -> tokenizers::Result<TemplateProcessing> {
    let optional = |key, role| if flag(config, key, false) { role } else { "" };
    let own = format!("{} $A {}", optional("add_bos_token", "bos_token"), optional("add_eos_token", "eos_token"));
    let second = own.split_whitespace().map(|part| format!("{}:1", part.replace("$A", "$B"))).collect::<Vec<_>>();
    let own_pair = format!("{own} {}", second.join(" "));
    let (single, pair) = match family {
        Family::T5 => ("$A eos_token", "$A eos_token $B eos_token"),
        Family::Nllb | Family::M2m100 | Family::Marian => ("$A eos_token", "$A $B eos_token"),
        Family::Bert => ("cls_token $A sep_token", "cls_token $A sep_token $B:1 sep_token:1"),
        Family::Roberta => ("cls_token $A sep_token", "cls_token $A sep_token sep_token $B sep_token"),
        Family::Llama | Family::Gpt2 => (&*own, &*own_pair),
    };
    let token = |(role, text): (&String, &String)| {
        if !pair.contains(role) {
            return None;
        }
        let id = tokenizer.token_to_id(text)?;
        tokenizers::processors::template::SpecialToken::new(role.clone(), vec![id], vec![text.clone()]).ok()
    };
    Ok(TemplateProcessing::builder()
        .try_single(single.split_whitespace().collect::<Vec<_>>())?
        .try_pair(pair.split_whitespace().collect::<Vec<_>>())?
        .special_tokens(special.iter().filter_map(token).collect::<Vec<_>>())
        .build()?)
}
