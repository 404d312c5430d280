//! A model with its weights: its loss and its logits.

use std::path::Path;
use std::rc::Rc;

use hasten::ops::{biased_linear_cross_entropy, frozen_linear, linear, linear_cross_entropy_value};
use hasten::torch::{grad_enabled, without_autocast};
use hasten::{DType, Device, Group, Loss, Parameter, Parameters, Pass, Result, Tensor, refuse, save_parameters};

use crate::architectures::{Network, Outline};
use crate::example::{indices, pack, targets, vector};
use crate::flow::Flow;
use crate::lora::peft;
use crate::lora::rows::TokenRows;
use crate::saved::SavedForm;
use crate::weights::WEIGHTS_FILE;
use crate::{Example, Label, Usage};

/// A language model or a classifier, on a device.
pub struct Model {
    pub(crate) network: Box<dyn Network>,
    pub(crate) outline: Rc<Outline>,
    /// A classifier's is part of its network.
    pub(crate) head: Option<Head>,
    /// The rows of the embedding table that are trained beside an adapter.
    pub(crate) token_rows: Option<TokenRows>,
    pub(crate) parameters: Parameters,
    pub(crate) saved_form: SavedForm,
    pub(crate) group: Group,
}

pub(crate) struct Head {
    pub(crate) weight: Parameter,
    pub(crate) bias: Option<Parameter>,
    pub(crate) token_rows: Option<TokenRows>,
}

impl Head {
    /// Runs `body` on the states, the weight and the bias. On another accelerator, the states go to the weight.
    fn with_weights(
        &self,
        states: &Tensor,
        body: impl FnOnce(&Tensor, &Tensor, Option<&Tensor>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let weight = self.weight.where_kept(true)?;
        let device = if weight.device() == Device::CPU { states.device() } else { weight.device() };
        let there = |tensor: &Tensor| tensor.to(device, tensor.dtype());
        let bias = self.bias.as_ref().map(|bias| there(&bias.where_kept(true)?)).transpose()?;
        let output = body(&there(states)?, &there(&weight)?, bias.as_ref())?;
        output.to(states.device(), output.dtype())
    }

    pub(crate) fn logits(&self, states: &Tensor) -> Result<Tensor> {
        self.with_weights(states, |states, weight, bias| {
            let logits =
                if weight.requires_grad() { linear(states, weight, None)? } else { frozen_linear(states, weight)? };
            if let Some(rows) = &self.token_rows {
                rows.offsets(states)?.add_to(&logits, 0)?;
            }
            let Some(bias) = bias else { return Ok(logits) };
            without_autocast(logits.device(), || logits.to_dtype(DType::F32)?.add(bias))
        })
    }
}

impl Model {
    /// Its parameters, under transformers' names.
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// The cross-entropy of the examples' trained tokens or classes, or the squared error of their values.
    pub fn loss(&self, pass: &Pass, examples: &[Example]) -> Result<Loss> {
        let count = examples.iter().map(Example::trained).sum();
        let Some(head) = &self.head else {
            return Ok(Loss::new(label_loss(&self.logits(pass, examples)?, examples)?, count));
        };
        let loss = if grad_enabled()? { biased_linear_cross_entropy } else { linear_cross_entropy_value };
        let sum = head.with_weights(&self.target_states(pass, examples)?, |states, weight, bias| {
            let targets = targets(examples, states.device())?;
            match &head.token_rows {
                Some(rows) => rows.offsets(states)?.cross_entropy(states, weight, bias, &targets),
                None => loss(states, weight, bias, &targets),
            }
        })?;
        Ok(Loss::new(sum, count))
    }

    /// The logits that predict each trained token, in the examples' order, or a classifier's for each example.
    pub fn logits(&self, pass: &Pass, examples: &[Example]) -> Result<Tensor> {
        if let Some(head) = &self.head {
            return head.logits(&self.target_states(pass, examples)?.narrow(
                0,
                0,
                examples.iter().map(Example::trained).sum(),
            )?);
        }
        if examples.is_empty() || examples.iter().any(|example| example.source.is_empty()) {
            refuse!("a batch needs at least one example, and each example a token");
        }
        let flow =
            Flow::new(examples.iter().map(|example| example.source.iter().chain(&example.target)), pass.device());
        let second_starts: Vec<_> = examples.iter().map(|example| example.source.len()).collect();
        self.network.classify(&pass.packed(&flow.lengths), &flow, &self.embed(&[&flow])?[0], &second_starts)
    }

    /// The state that predicts each trained token, padded to the size that suits the device.
    fn target_states(&self, pass: &Pass, examples: &[Example]) -> Result<Tensor> {
        if examples.is_empty()
            || examples.iter().any(|it| it.source.is_empty() || it.label.is_some() || it.trained() == 0)
        {
            refuse!("a batch needs at least one example, and each example a source token and a target token");
        }
        let (device, start) = (pass.device(), [self.outline.start_token]);
        let sources =
            self.outline.is_encoder_decoder.then(|| Flow::new(examples.iter().map(|example| &example.source), device));
        let texts = examples
            .iter()
            .map(|it| if sources.is_some() { &start[..] } else { &it.source }.iter().chain(it.target_inputs()));
        let flow = Flow::new(texts, device).after(sources.as_ref());

        let mut end = 0;
        let predicting = examples.iter().zip(&flow.lengths).flat_map(|(example, length)| {
            end += length;
            let first = end - example.target.len();
            example.trained_positions().map(move |position| first + position)
        });
        let predicting: Vec<usize> = predicting.collect();
        let rows = (predicting.len() < flow.ids.len()).then(|| indices(predicting, device)).transpose()?;
        self.run(pass, sources.as_ref(), &flow, rows.as_ref())
    }

    /// Encodes any sources, and decodes `flow`.
    pub(crate) fn run(
        &self,
        pass: &Pass,
        sources: Option<&Flow>,
        flow: &Flow,
        rows: Option<&Tensor>,
    ) -> Result<Tensor> {
        let embedded = self.embed(&sources.into_iter().chain([flow]).collect::<Vec<_>>())?;
        let encode = |sources: &Flow| self.network.encode(&pass.packed(&sources.lengths), sources, &embedded[0]);
        let memory = sources.map(encode).transpose()?;
        self.network.decode(&pass.packed(&flow.lengths), flow, &embedded[embedded.len() - 1], memory.as_ref(), rows)
    }

    /// One lookup for all, because each lookup's gradient is as large as the table.
    fn embed(&self, flows: &[&Flow]) -> Result<Vec<Tensor>> {
        let (device, ids) =
            (flows[0].device, flows.iter().map(|flow| pack(&flow.ids, 0, flow.device)).collect::<Vec<_>>());
        let (table, all) = (self.network.embedding(), vector(&ids.concat(), device)?);
        let is_tied = self.head.as_ref().is_some_and(|head| head.weight.name() == table.weight().name());
        let mut embedded = if is_tied { table.forward_tied(&all) } else { table.forward(&all) }?;
        if let Some(rows) = &self.token_rows {
            embedded = rows.embed(&all, &embedded)?;
        }
        if flows.len() == 1 {
            Ok(vec![embedded])
        } else {
            embedded.split(&ids.iter().map(Vec::len).collect::<Vec<_>>(), 0)
        }
    }

    /// Says how it is given its texts, which [`Self::save`] writes as `hasten.json`.
    pub fn set_usage(&mut self, usage: Usage) {
        let own = &mut self.saved_form.usage;
        *own = Usage { labels: own.labels.take(), quantization: own.quantization, ..usage };
    }

    /// Writes a folder that transformers loads, or for LoRA one that PEFT loads. Other files in it stay.
    ///
    /// In a job of several processes, each must call it, and rank 0 writes.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        const NAME: &str = "saving the model";
        let (folder, group) = (folder.as_ref(), &self.group);
        group.agree(NAME, if group.is_main() { self.saved_form.write(folder) } else { Ok(()) })?;
        let named = |parameter: Parameter| (format!("{}{}", peft::PREFIX, parameter.name()), parameter);
        let saved = if self.saved_form.is_adapter {
            save_parameters(folder.join(peft::WEIGHTS_FILE), self.parameters.trainable().map(named))
        } else {
            self.parameters.save(folder.join(WEIGHTS_FILE))
        };
        group.agree(NAME, saved)
    }
}

/// A classifier's summed loss, from its logits.
pub fn label_loss(logits: &Tensor, examples: &[Example]) -> Result<Tensor> {
    let ([count, outputs], device) = (logits.dims()?, logits.device());
    let (mut classes, mut values) = (Vec::new(), Vec::new());
    for example in examples {
        match example.label {
            Some(Label::Class(class)) if outputs > 1 && (class as usize) < outputs => classes.push(i64::from(class)),
            Some(Label::Value(value)) if outputs == 1 => values.push(value),
            label => refuse!("a classifier with {outputs} outputs cannot learn the label {label:?}"),
        }
    }
    without_autocast(device, || {
        let logits = logits.to_dtype(DType::F32)?;
        if outputs > 1 {
            return logits.cross_entropy_sum(&vector(&classes, device)?);
        }
        logits.sub(&Tensor::from_slice(&values, &[count, 1], device)?)?.square()?.sum()
    })
}
