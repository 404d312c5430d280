//! The changes of settings that an error can ask for.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A change of settings that would get past an error.
///
/// It displays as a sentence for a program's author. A command line words it with its own flags instead, through
/// [`Error::describe`](crate::Error::describe).
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub enum Remedy {
    /// Give the other ranks more time.
    RaiseTimeout,
    /// Compare the ranks' collectives before each one runs.
    DebugCollectives,
    /// Make the mesh's axes fit the number of processes.
    ChangeTopology,
    /// Shard within groups that are smaller than the job.
    ShardInGroups,
    /// Shard the gradients, as in ZeRO 2.
    ShardGradients,
    /// Shard the weights too, as in FSDP.
    ShardFully,
    /// Shard the weights in place of an axis that cannot divide this model.
    ShardInstead {
        /// `tensor`, `context` or `pipeline`.
        axis: String,
    },
    /// Train in bf16.
    UseBf16,
    /// Train a LoRA adapter, and not the weights themselves.
    TrainAdapter,
    /// Train the embedding table and the head whole, beside an adapter.
    TrainTables,
    /// Let transformers run a model that hasten does not implement.
    UseTransformers,
    /// Allow the Python code in a model's repository to run.
    TrustRemoteCode,
    /// Run on an accelerator.
    ChooseAccelerator,
    /// Run on the CPU, or simulate the missing device.
    UseCpuOrSimulate {
        /// The kind of device that is missing.
        device: String,
    },
    /// Keep some of a frozen model's weights off the device, or quantise them.
    OffloadWeights,
    /// Make one example cost less, since no micro-batch is smaller than one.
    ShrinkExample,
    /// Make batches smaller, since the optimizer in backward cannot split them.
    ShrinkBatch,
    /// Start again with micro-batches of half the size, since a step that other ranks have begun cannot be retried.
    HalveMicroBatches {
        /// How many examples did not fit at once.
        examples: usize,
    },
}

impl fmt::Display for Remedy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sentence = match self {
            Self::RaiseTimeout => "To wait longer, raise the timeout (HASTEN_TIMEOUT).",
            Self::DebugCollectives => "Debug mode (ACCELERATE_DEBUG_MODE=1) shows which.",
            Self::ChangeTopology => "Change the number of processes, or how they are divided.",
            Self::ShardInGroups => "Set a smaller shard group, or turn sharding off.",
            Self::ShardGradients => "To save as much, shard the gradients.",
            Self::ShardFully => "Use full sharding.",
            Self::ShardInstead { axis } => {
                &format!("Turn {axis} parallelism off, and use full sharding to save memory.")
            }
            Self::UseBf16 => "Use bf16.",
            Self::TrainAdapter => "Train a LoRA adapter over them.",
            Self::TrainTables => "Name the head among the adapter's modules_to_save.",
            Self::UseTransformers => "transformers may be able to run it.",
            Self::TrustRemoteCode => "Read that code, and allow it if you trust it.",
            Self::ChooseAccelerator => "Name an accelerator as the device.",
            Self::UseCpuOrSimulate { device } => &format!(
                "Set HASTEN_DEVICE=cpu, or check a program without the hardware with HASTEN_DEVICE={device} \
                 HASTEN_SIMULATE=1."
            ),
            Self::OffloadWeights => "A device map or quantised weights would help.",
            Self::ShrinkExample => {
                "One example alone does not fit. Shorter examples, activation checkpointing, a 16-bit precision or \
                 fewer trained parameters would help."
            }
            Self::ShrinkBatch => "The optimizer in backward cannot split a batch. A smaller batch would help.",
            Self::HalveMicroBatches { examples } => &format!(
                "A step that other processes have begun cannot be retried. {examples} examples at once did not fit: \
                 set the micro-batch size to {}.",
                examples / 2
            ),
        };
        formatter.write_str(sentence)
    }
}
