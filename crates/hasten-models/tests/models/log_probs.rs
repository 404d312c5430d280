//! Tokens' log-probabilities: with a shared prompt, at a temperature, and with the adapter off.

use hasten_models::Lora;

use super::*;

#[path = "../families/mod.rs"]
mod family_names;

/// Three answers to one prompt, one of a single token, and then another prompt's.
fn answers() -> Vec<Example> {
    let prompt: Vec<u32> = (10..19).collect();
    let mut with_a_gap = Example::new(prompt.clone(), (30..38).collect());
    with_a_gap.untrained.push(2..4);
    let [one_token, longer] = [vec![40], (50..55).collect()].map(|answer| Example::new(prompt.clone(), answer));
    vec![with_a_gap, one_token, longer, Example::new(vec![20, 21], vec![22, 23, 24])]
}

fn language_models() -> Vec<&'static str> {
    let mut names = family_names::all();
    names.retain(|name| *name != "modernbert");
    [&names[..], &["llama3", "mistral", "gpt2", "bart"]].concat()
}

#[test]
fn a_prompt_that_is_computed_once_gives_the_same_log_probabilities_and_gradients() {
    for name in language_models() {
        let model = Folder::of(name).load().unwrap();
        let outcome = |shares: bool| {
            let mut run = accelerator().prepare(model.parameters().clone(), Sgd::new(0.0), Loader::new(vec![()], 1))?;
            let mut found = Vec::new();
            run.backward(|pass| {
                let predictions = if shares {
                    model.predict_sharing_prompts(pass, &answers())?
                } else {
                    model.predict(pass, &answers())?
                };
                let log_probs = predictions.log_probs(1.0)?;
                found = values(&log_probs);
                Ok(hasten::Loss::new(log_probs.square()?.mean()?, 1))
            })?;
            let gradients = model.parameters().trainable().filter_map(|parameter| parameter.tensor().grad().unwrap());
            Ok::<_, hasten::Error>((found, gradients.flat_map(|gradient| values(&gradient)).collect::<Vec<_>>()))
        };
        let (log_probs, gradients) = outcome(true).unwrap();
        let (expected, expected_gradients) = outcome(false).unwrap();
        assert_close(&log_probs, &expected, 1e-4, name);
        assert_close(&gradients, &expected_gradients, 1e-3, name);
    }
}

#[test]
fn the_temperature_divides_the_logits_after_any_bias_and_soft_cap() {
    let labels = answers().into_iter().flat_map(|example| {
        example.trained_positions().map(|position| i64::from(example.target[position])).collect::<Vec<_>>()
    });
    let labels: Vec<i64> = labels.collect();
    let labels = Tensor::from_slice(&labels, &[labels.len(), 1], hasten::Device::CPU).unwrap();
    for name in ["llama3", "gemma2", "marian"] {
        let model = Folder::of(name).load().unwrap();
        let both = accelerator().evaluate(|pass| {
            let predictions = model.predict(pass, &answers())?;
            let expected = predictions.logits()?.scale(0.6_f64.recip())?.log_softmax(1)?.gather(1, &labels)?;
            Ok([values(&predictions.log_probs(0.6)?), values(&expected)])
        });
        let [found, expected] = both.unwrap();
        assert_close(&found, &expected, 1e-5, name);
    }
}

#[test]
fn with_its_adapter_off_a_model_is_its_base() {
    for (name, is_dora) in [("llama3", true), ("qwen3-moe", false), ("t5", false)] {
        let folder = Folder::of(name);
        let mut lora = Lora::new(2);
        lora.dora = is_dora;
        let mut options = with_dropout(0.0);
        options.lora = Some(lora);
        let adapted = folder.load_with(&options).unwrap();
        for parameter in adapted.parameters().trainable() {
            let weight = parameter.tensor().detach().unwrap();
            weight.copy_(&weight.add_scalar(0.1).unwrap()).unwrap();
        }
        let log_probs = |model: &Model, uses_adapter: bool| {
            let of_pass = |pass: &hasten::Pass| {
                let pass = if uses_adapter { pass.clone() } else { pass.without_adapters() };
                model.predict(&pass, &answers())?.log_probs(1.0)
            };
            values(&accelerator().evaluate(of_pass).unwrap())
        };
        let base = log_probs(&folder.load().unwrap(), true);
        assert_close(&log_probs(&adapted, false), &base, 1e-5, name);
        assert!(log_probs(&adapted, true).iter().zip(&base).any(|(tuned, base)| (tuned - base).abs() > 1e-2), "{name}");
    }
}
