//! What a model is told about the forward pass that it is in, and the seam around its units.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use hasten_torch::{Generator, autocast_dtype, without_autocast};

use super::dropout_mask::MaskSource;
use super::stage::{Boundary, Outbox};
use crate::distributed::mesh::Mesh;
use crate::parallel_config::ParallelConfig;
use crate::{DType, Device, Group, Precision, Result, Tensor, Unit};

/// A unit's run, from its inputs to its outputs.
pub(crate) type Body = Rc<dyn Fn(&[Tensor]) -> Result<Vec<Tensor>>>;

/// Something that the engine does around each unit, from outside the model. It may call `body` more than once.
pub(crate) trait Wrapper {
    fn around(&self, pass: &Pass, unit: &Unit, inputs: &[Tensor], body: Body) -> Result<Vec<Tensor>>;
}

/// The stages of a pipeline on which a pass's results count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Readers {
    EveryStage,
    LastStage,
}

/// One forward pass of a model.
#[derive(Clone)]
pub struct Pass {
    device: Device,
    training: bool,
    uses_adapters: bool,
    generator: Rc<Generator>,
    pub(crate) masks: Rc<MaskSource>,
    /// The examples' lengths, if dropout's inputs are packed tokens.
    pub(crate) lengths: Option<Rc<[usize]>>,
    /// Under context parallelism, the rows of those packed tokens that this rank has.
    pub(crate) own_rows: Option<Range<usize>>,
    /// Whether the model has divided its tokens among the context's ranks.
    pub(crate) has_shared_tokens: Rc<Cell<bool>>,
    /// Innermost first.
    wrappers: Rc<[Rc<dyn Wrapper>]>,
    pub(crate) mesh: Rc<Mesh>,
    /// Under full sharding, the ranks that must run the same units.
    lockstep_group: Group,
    /// The type of the hidden states between blocks.
    pub(crate) stream_dtype: DType,
    pub(crate) readers: Readers,
    pub(crate) boundary: Rc<Boundary>,
    pub(crate) outbox: Rc<Outbox>,
}

impl Pass {
    pub(crate) fn new(
        parallel: &ParallelConfig,
        precision: Precision,
        training: bool,
        readers: Readers,
        generator: Generator,
        wrappers: Vec<Rc<dyn Wrapper>>,
    ) -> Self {
        let mesh = &parallel.mesh;
        Self {
            device: parallel.device,
            training,
            uses_adapters: true,
            generator: Rc::new(generator),
            masks: Rc::default(),
            lengths: None,
            own_rows: None,
            has_shared_tokens: Rc::default(),
            wrappers: wrappers.into(),
            mesh: Rc::new(mesh.clone()),
            lockstep_group: if parallel.sharding.shards_parameters() { mesh.reduce.clone() } else { Group::default() },
            stream_dtype: precision.param_dtype(),
            readers,
            boundary: Rc::default(),
            outbox: Rc::default(),
        }
    }

    /// The same pass, for another micro-batch.
    pub(crate) fn for_micro_batch(&self, masks: MaskSource) -> Self {
        Self { masks: Rc::new(masks), has_shared_tokens: Rc::default(), boundary: Rc::default(), ..self.clone() }
    }

    pub(crate) fn on_rows(&self, rows: Range<usize>) -> Self {
        Self { own_rows: Some(rows), ..self.clone() }
    }

    /// The same pass, for tensors whose first dimension is the tokens of examples of these lengths, end to end.
    ///
    /// It tells [`Self::dropout`] each row's example and position. The tokens may be padded to their
    /// [`padded_size`](crate::ops::padded_size).
    #[must_use]
    pub fn packed(&self, lengths: &[usize]) -> Self {
        Self { lengths: Some(lengths.into()), ..self.clone() }
    }

    /// The same pass, in which a model leaves out its adapters, as under PEFT's `disable_adapter`.
    #[must_use]
    pub fn without_adapters(&self) -> Self {
        Self { uses_adapters: false, ..self.clone() }
    }

    /// Whether a layer that has an adapter is to add it.
    pub fn uses_adapters(&self) -> bool {
        self.uses_adapters
    }

    /// Says that the model runs `count` sequences for each example, one after the other, as with the two
    /// answers of a preference. [`Self::dropout`] then knows each sequence's example.
    pub fn set_sequences_per_example(&self, count: usize) {
        self.masks.sequences_per_example.set(count);
    }

    /// Where the model's tensors are.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Whether dropout is on.
    pub fn is_training(&self) -> bool {
        self.training
    }

    /// The run's own generator. Draw from no other, or a recomputed unit will not repeat its first run.
    ///
    /// Its stream depends on the seed, the step and the replica. Unlike dropout's masks, its draws change with the split.
    pub fn generator(&self) -> &Generator {
        &self.generator
    }

    /// A new seed, for code that can draw only from a generator of its own. A recomputed unit gets the same ones again.
    #[doc(hidden)]
    pub fn next_seed(&self) -> u64 {
        self.masks.next_seed()
    }

    /// Whether the weights are divided among processes, so that all of them must run the same units.
    #[doc(hidden)]
    pub fn has_sharded_weights(&self) -> bool {
        self.lockstep_group.size() > 1
    }

    /// Whether this process must run the model again: if it `wants` to, or another that needs its shards does.
    ///
    /// It is for a loop, such as generation, whose length differs between processes. Each must ask before each turn.
    pub fn must_go_on(&self, wants: bool) -> Result<bool> {
        Ok(self.lockstep_group.all_gather_object("the next turn of a model", &wants)?.contains(&true))
    }

    /// Runs a unit, and lets the engine act around it. With activation checkpointing, `body` runs again in backward.
    ///
    /// So `body` must give the same result each time, and every tensor that it uses which needs a gradient must
    /// be a parameter or come through `inputs`. With full sharding, the unit's parameters exist only inside `body`,
    /// and every process must run the same units in the same order.
    pub fn around(
        &self,
        unit: &Unit,
        inputs: &[Tensor],
        body: impl Fn(&Self, &[Tensor]) -> Result<Vec<Tensor>> + 'static,
    ) -> Result<Vec<Tensor>> {
        let pass = self.clone();
        let mut run: Body = Rc::new(move |inputs| body(&pass, inputs));
        for wrapper in self.wrappers.iter() {
            let wrapper = Rc::clone(wrapper);
            let pass = self.clone();
            let unit = unit.clone();
            let inner = run;
            run = Rc::new(move |inputs| wrapper.around(&pass, &unit, inputs, Rc::clone(&inner)));
        }
        run(inputs)
    }

    /// Runs `body` on `input`, in 32 bits if the pass is in fp16. It is for a layer whose outputs can exceed 65504.
    pub fn in_full_range(&self, input: &Tensor, body: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        if autocast_dtype(self.device)? != Some(DType::F16) {
            return body(input);
        }
        without_autocast(self.device, || body(&input.to_dtype(DType::F32)?))
    }
}
