//! The engine's remedies, worded with the command's flags. The engine itself names none.

use std::fmt::Display;

use hasten::{Error, Remedy};

/// An error's message as the `hasten` command shows it.
pub fn describe_with_flags(error: &Error) -> String {
    error.describe(with_flags)
}

/// Says where a refusal arose, and keeps its remedy. Any other error stays as it is.
pub(crate) fn refusal_at(place: impl Display, error: Error) -> Error {
    match error {
        Error::Refused(problem) => Error::Refused(problem.context(place)),
        other => other,
    }
}

fn with_flags(remedy: &Remedy) -> String {
    let sentence = match remedy {
        Remedy::RaiseTimeout => "To wait longer, raise the timeout (--timeout).",
        Remedy::DebugCollectives => "--debug shows which.",
        Remedy::ChangeTopology => {
            "Change the number of processes, or set --pipeline-parallel, --context-parallel, --tensor-parallel or \
             --shard-group-size, which win over any config's."
        }
        Remedy::ShardInGroups => "Pass a smaller --shard-group-size, or --shard none.",
        Remedy::ShardGradients => "To save as much, pass --shard gradients.",
        Remedy::ShardFully => "Pass --shard full.",
        Remedy::ShardInstead { axis } => &format!("Pass --{axis}-parallel 1, and --shard full to save memory."),
        Remedy::UseBf16 => "Use --precision bf16.",
        Remedy::TrainAdapter => "Add --lora-rank to train an adapter over them.",
        Remedy::TrainTables => "Pass --lora-modules-to-save lm_head, which trains both tables whole.",
        Remedy::UseTransformers => "With --model-impl auto, transformers runs what hasten does not implement.",
        Remedy::TrustRemoteCode => "Read that code, and pass --trust-remote-code if you trust it.",
        Remedy::ChooseAccelerator => "Name an accelerator with --device.",
        Remedy::UseCpuOrSimulate { device } => {
            &format!("Use `--device cpu`, or check a program without the hardware with `--device {device} --simulate`.")
        }
        Remedy::OffloadWeights => "Pass --device-map auto, a lower --max-memory, or --quantize nf4.",
        Remedy::HalveMicroBatches { examples } => &format!(
            "A step that other processes have begun cannot be retried. {examples} examples at once did not fit: pass \
             --micro-batch-size {}.",
            examples / 2
        ),
        // The estimate of memory follows these, and names the flags that would save the most.
        Remedy::ShrinkExample | Remedy::ShrinkBatch => &remedy.to_string(),
    };
    sentence.to_owned()
}
