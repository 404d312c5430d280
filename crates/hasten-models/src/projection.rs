//! The linear layers of a model's blocks, with any LoRA adapter on them.

use hasten::layers::{GroupedLinear, Linear};
use hasten::ops::{self, ExpertInput, GatedInput, Routing};
use hasten::{Pass, Result, Tensor, bug};

use crate::lora::LoraLayer;
use crate::lora::experts::ExpertsLora;
use crate::qat::FakeQuantizer;

/// A linear layer that LoRA may have adapted.
pub(crate) struct Projection {
    pub(crate) base_layer: Linear,
    pub(crate) lora: Option<LoraLayer>,
    pub(crate) fake_quantizer: Option<FakeQuantizer>,
}

impl Projection {
    /// From `[tokens, in_features]` to `[tokens, out_features]`.
    pub(crate) fn forward(&self, pass: &Pass, input: &Tensor) -> Result<Tensor> {
        let [output] = Self::forward_together(pass, input, [self])?;
        Ok(output)
    }

    /// As [`Self::forward`], for the output of a gate.
    pub(crate) fn forward_gated(&self, pass: &Pass, input: GatedInput) -> Result<Tensor> {
        let lora = self.lora_in(pass);
        if self.fake_quantizer.is_some() || lora.is_some_and(|lora| lora.has_dropout(pass)) {
            return self.forward(pass, &input.compute()?);
        }
        let output = self.base_layer.forward_gated(input, lora.map(LoraLayer::weights))?;
        match lora {
            Some(lora) => lora.finish(pass, &self.base_layer, output),
            None => Ok(output),
        }
    }

    fn lora_in(&self, pass: &Pass) -> Option<&LoraLayer> {
        if pass.uses_adapters() { self.lora.as_ref() } else { None }
    }

    /// In quantisation-aware training, where the adapter sees the input as it is and is not rounded itself.
    fn forward_unfused(&self, pass: &Pass, input: &Tensor) -> Result<Tensor> {
        let output = match &self.fake_quantizer {
            Some(fake_quantizer) => fake_quantizer.linear(&self.base_layer, input)?,
            None => self.base_layer.forward(input)?,
        };
        match self.lora_in(pass) {
            Some(lora) => lora.add_with_dropout(pass, &self.base_layer, input, output),
            None => Ok(output),
        }
    }

    /// The outputs of several projections of one input.
    pub(crate) fn forward_together<const N: usize>(
        pass: &Pass,
        input: &Tensor,
        projections: [&Self; N],
    ) -> Result<[Tensor; N]> {
        if projections.iter().any(|projection| projection.fake_quantizer.is_some()) {
            let outputs = projections.iter().map(|it| it.forward_unfused(pass, input)).collect::<Result<Vec<_>>>()?;
            let Ok(outputs) = outputs.try_into() else { bug!("a projection gave no output") };
            return Ok(outputs);
        }
        // With dropout each adapter has an input of its own, so it is added afterwards.
        let layers = projections.map(|projection| match projection.lora_in(pass) {
            Some(lora) if !lora.has_dropout(pass) => (&projection.base_layer, Some(lora.weights())),
            _ => (&projection.base_layer, None),
        });
        let base_outputs = Linear::forward_together(input, &layers)?;
        let mut outputs = Vec::new();
        for (projection, output) in projections.into_iter().zip(base_outputs) {
            let base_layer = &projection.base_layer;
            outputs.push(match projection.lora_in(pass) {
                Some(lora) if lora.has_dropout(pass) => lora.add_with_dropout(pass, base_layer, input, output)?,
                Some(lora) => lora.finish(pass, base_layer, output)?,
                None => output,
            });
        }
        let Ok(outputs) = outputs.try_into() else { bug!("a projection gave no output") };
        Ok(outputs)
    }

    /// The outputs of a layer that stands for several, as parts of these sizes. Under tensor parallelism the ranks'
    /// slices of its weight do not follow the parts, so the outputs are joined and each part is divided anew.
    pub(crate) fn forward_fused<const N: usize>(
        &self,
        pass: &Pass,
        input: &Tensor,
        sizes: [usize; N],
    ) -> Result<[Tensor; N]> {
        let parts = pass.all_gather_outputs(&self.forward(pass, input)?)?.split(&sizes, 1)?;
        let own_parts = parts.iter().map(|part| pass.own_outputs(part)).collect::<Result<Vec<_>>>()?;
        let Ok(own_parts) = own_parts.try_into() else { bug!("a fused projection gave too few parts") };
        Ok(own_parts)
    }

    /// The layer as a [whole sublayer](ops::sublayer) takes it, if it can.
    pub(crate) fn for_sublayer(&self) -> Result<Option<ops::Projection>> {
        if self.fake_quantizer.is_some() || self.lora.as_ref().is_some_and(LoraLayer::is_dora) {
            return Ok(None);
        }
        self.base_layer.for_sublayer(self.lora.as_ref().map(LoraLayer::weights))
    }

    /// As [`Self::for_sublayer`], if that takes them all.
    pub(crate) fn all_for_sublayer(projections: &[&Self]) -> Result<Option<Vec<ops::Projection>>> {
        projections.iter().map(|projection| projection.for_sublayer()).collect()
    }

    /// As [`Self::forward_together`], with each output as `[tokens, heads, head_dim]`.
    pub(crate) fn forward_to_heads<const N: usize>(
        pass: &Pass,
        input: &Tensor,
        projections: [&Self; N],
        head_dim: usize,
    ) -> Result<[Tensor; N]> {
        let mut outputs = Self::forward_together(pass, input, projections)?;
        for output in &mut outputs {
            let [_, out_features] = output.dims()?;
            *output = output.unflatten(1, &[out_features / head_dim, head_dim])?;
        }
        Ok(outputs)
    }
}

/// A linear layer for each expert of a mixture, which LoRA may have adapted.
pub(crate) struct ExpertProjection {
    pub(crate) base_layer: GroupedLinear,
    pub(crate) lora: Option<ExpertsLora>,
}

impl ExpertProjection {
    /// To `[slots, out_features]`.
    pub(crate) fn forward(&self, pass: &Pass, input: ExpertInput, routing: &Routing) -> Result<Tensor> {
        let output = self.base_layer.forward(input, routing)?;
        match &self.lora {
            Some(lora) if pass.uses_adapters() => lora.add_to(&output, input, routing),
            _ => Ok(output),
        }
    }
}
