//! Running transformers' forward pass on hasten's parameters.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;

use hasten::torch::note;
use hasten::torch::python::{Argument, Object, answering};
use hasten::{Accelerator, Error, Parameter, Pass, Precision, Remedy, Result, Sharding, Tensor, bug, refuse};
use serde::Deserialize;
use serde_json::json;

use super::decoding::CacheUse;
use super::layers::seed_global_generator;
use super::rectangle::Rectangle;
use super::{Decoding, Layers, python_module};
use crate::batch::PackedBatch;
use crate::trainable_model::{Prediction, TrainableModel};
use crate::{Labels, Model, Task};

pub(crate) struct Runner {
    /// `Runner`, of `runner.py`.
    pub(super) python: Object,
    layers: Rc<Layers>,
    trial: Trial,
    /// `None` until the first generation.
    pub(super) cache_use: Cell<Option<CacheUse>>,
}

/// What `Runner.probe` finds.
#[derive(Default, Deserialize)]
#[serde(default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
struct Trial {
    /// Whether the model does more to its head's output than scale it, so that the loss cannot be fused with the head.
    gives_logits: bool,
    /// Whether the model's head is a linear layer that it calls, and so is hasten's.
    has_plain_head: bool,
    sees_later_tokens: bool,
    sees_padding: bool,
}

impl Trial {
    fn runs_examples_alone(&self, task: Task) -> bool {
        self.sees_padding && task == Task::Classify
    }

    fn warn(&self, class_name: &str, task: Task) {
        if self.sees_later_tokens {
            note(format_args!(
                "Warning: each token of {class_name} sees the later ones, so it can copy what it should predict. Check \
                 the config for an option such as is_decoder."
            ));
        }
        if self.runs_examples_alone(task) {
            note(format_args!(
                "Notice: padding would change the outputs of {class_name}, so each example runs by itself"
            ));
        } else if self.sees_padding {
            note(format_args!(
                "Warning: the outputs of {class_name} change with padding, as they do in transformers, and so with the \
                 lengths of the examples that run together. Micro-batches of one example have none."
            ));
        }
    }
}

impl Runner {
    /// Makes an instance of transformers' class around the model's parameters, and tries it on a few tokens.
    pub(crate) fn new(model: &Model, accelerator: &Accelerator, dropout: Option<f64>) -> Result<Self> {
        let conversion = model.published.as_ref().and_then(|weights| weights.files.conversion.as_ref());
        let (Some(architecture), Some(layers), Some(conversion)) =
            (&model.spec.transformers, model.network.for_transformers(), conversion)
        else {
            bug!("a native architecture needs no Python");
        };
        conversion.read_constants(accelerator.group().is_main())?;
        let head = model.lm_head.as_ref().map(|lm_head| &lm_head.weight);
        let parameters: HashMap<&str, &Parameter> =
            layers.parameters.values().chain(head).map(|parameter| (parameter.name(), parameter)).collect();
        let is_resident: HashMap<_, _> =
            parameters.iter().map(|(name, parameter)| (name, parameter.is_resident())).collect();
        let precision = accelerator.precision();
        let options = json!({
            "tolerance": trial_tolerance(precision),
            "is_resident": is_resident,
            "num_labels": model.metadata.usage.labels.as_ref().map(Labels::num_labels),
            "dropout": dropout,
            "is_encoder_decoder": model.spec.is_encoder_decoder,
        });
        let like = |dtype| Tensor::empty(&[0], dtype, accelerator.device().device());
        let likes = [like(precision.param_dtype())?, like(precision.compute_dtype())?];
        let arguments = [
            Argument::Object(&architecture.python),
            Argument::Object(&conversion.python),
            Argument::Json(options),
            Argument::Tensors(&likes),
        ];
        let give_parameter = |request: &str, arguments: &[Object]| {
            let ("parameter", [name]) = (request, arguments) else {
                bug!("Python asked for `{request}` while binding")
            };
            Object::new(&Argument::Tensor(&parameters[name.text()?.as_str()].tensor()))
        };
        let class_name = architecture.class_name();
        let python = match answering(&give_parameter, || python_module("runner")?.call_method("Runner", &arguments)) {
            Err(Error::Torch { message, .. }) => {
                refuse!("transformers cannot build {class_name} with these options: {message}")
            }
            python => python?,
        };

        let mut runner = Self { python, layers, trial: Trial::default(), cache_use: Cell::new(None) };
        let probe = |pass: &Pass| runner.answering(model, pass, 1, || runner.python.call_method("probe", &[]));
        runner.trial = match accelerator.evaluate(probe) {
            Err(Error::Torch { message, .. }) => {
                let hint = if precision == Precision::Fp32 {
                    "It may need an image or a sound"
                } else {
                    "It may run only in fp32"
                };
                refuse!("transformers' {class_name} fails on a short text in {precision}: {message}. {hint}.")
            }
            trial => trial?.parse()?,
        };
        if accelerator.group().is_main() {
            runner.trial.warn(class_name, model.spec.task());
        }
        if runner.trial.runs_examples_alone(model.spec.task()) {
            check_blocks_may_run_for_each_example(accelerator, class_name)?;
        }
        if model.trainable_tokens.is_some() && !runner.trial.has_plain_head {
            refuse!(
                "the head of {class_name} is no linear layer, so rows of it cannot be trained beside an adapter. Train the whole \
                 model."
            );
        }
        Ok(runner)
    }

    /// Runs `body`, in which Python may run the model on a rectangle of `examples` rows.
    pub(super) fn answering<T>(
        &self,
        model: &Model,
        pass: &Pass,
        examples: usize,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let answer = |request: &str, arguments: &[Object]| {
            let output = match (request, arguments, &model.lm_head) {
                ("embed", [input_ids], _) => {
                    by_rows(&input_ids.tensor()?.unsqueeze(-1)?, |ids| model.embed_tokens(&ids.flatten(0, 1)?))?
                }
                ("head", [hidden_states], Some(lm_head)) => {
                    by_rows(&hidden_states.tensor()?, |rows| lm_head.logits(rows))?
                }
                ("weight", [name], Some(lm_head)) if name.text()? == lm_head.weight.name() => lm_head.weight.fetch()?,
                _ => return self.layers.answer(pass, examples, request, arguments),
            };
            Object::new(&Argument::Tensor(&output))
        };
        seed_global_generator(pass)?;
        answering(&answer, body)
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        // If this fails, Python frees them later.
        let _ = self.python.call_method("release_tensors", &[]);
    }
}

/// How far rounding may take two ways of computing the same logits apart, as a share of the largest.
fn trial_tolerance(precision: Precision) -> f64 {
    match precision {
        Precision::Fp32 => 3e-4,
        // Its scales depend on all of a tensor, the padding too.
        Precision::Fp8 => 0.5,
        _ => 0.1,
    }
}

fn check_blocks_may_run_for_each_example(accelerator: &Accelerator, class_name: &str) -> Result<()> {
    // Ranks have different numbers of examples, and would gather the blocks different numbers of times.
    if accelerator.sharding() == Sharding::Full {
        refuse!(remedy: Remedy::ShardGradients, "{class_name} runs each example by itself, so its weights cannot be sharded.");
    }
    Ok(())
}

/// Applies a function of `[rows, columns]` to a tensor with any number of dimensions before its columns.
fn by_rows(input: &Tensor, function: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let mut shape = input.shape();
    let columns = shape.pop().unwrap_or(1);
    let output = function(&input.reshape(&[shape.iter().product(), columns])?)?;
    let [_, output_columns] = output.dims()?;
    shape.push(output_columns);
    output.reshape(&shape)
}

impl TrainableModel for Runner {
    fn predict(
        &self,
        model: &Model,
        pass: &Pass,
        encoder_batch: Option<&PackedBatch>,
        batch: &PackedBatch,
        rows_to_keep: Option<&Tensor>,
    ) -> Result<Prediction> {
        let rectangle = Rectangle::of(batch);
        let rows = rectangle.rows(rows_to_keep)?;
        let mut inputs = rectangle.ids_and_mask()?.to_vec();
        if let Some(encoder_batch) = encoder_batch {
            inputs.extend(Rectangle::of(encoder_batch).ids_and_mask()?);
        }
        let arguments =
            [Argument::Json(json!(pass.is_training())), Argument::Tensor(&rows), Argument::Tensors(&inputs)];
        let forward = || self.python.call_method("forward", &arguments)?.tensor();
        let output = self.answering(model, pass, batch.num_sequences(), forward)?;
        Ok(if self.trial.gives_logits { Prediction::Logits(output) } else { Prediction::HiddenStates(output) })
    }

    fn classify(&self, model: &Model, pass: &Pass, batch: &PackedBatch, second_starts: &[usize]) -> Result<Tensor> {
        let rectangle = Rectangle::of(batch);
        let mut inputs = rectangle.ids_and_mask()?.to_vec();
        inputs.push(rectangle.token_types(second_starts)?);
        let last_tokens: Vec<u32> = batch.cu_seqlens()[1..].iter().map(|end| batch.input_ids[end - 1]).collect();
        let arguments =
            [Argument::Json(json!(pass.is_training())), Argument::Json(json!(last_tokens)), Argument::Tensors(&inputs)];
        self.answering(model, pass, batch.num_sequences(), || self.python.call_method("classify", &arguments)?.tensor())
    }

    fn own_decoding(&self) -> Option<Decoding<'_>> {
        Some(Decoding::new(self))
    }
}
