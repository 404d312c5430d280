//! The device mesh as arithmetic: a job's ranks as a grid with named axes, after torchtitan's `ParallelDims`.
//!
//! From the outermost axis to the innermost, a rank is `(stage, copy, tensor rank)`. The ranks of one stage and one tensor
//! rank hold copies of the same weights, and are counted in two ways:
//!
//! ```text
//! copy = replica * shards + shard          who holds which shards
//!      = data rank * context + context rank    who gets which tokens
//! ```
//!
//! So the axes that talk most, tensor and then context, are those whose ranks are likeliest to share a machine.

use std::fmt;

/// More than any cluster has, and few enough for a plan to list.
const MOST_PROCESSES: usize = 1 << 20;

/// A direction in the mesh. The ranks that differ only along it form a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Axis {
    /// Each rank has other layers.
    Pipeline,
    /// Each rank has the same shards.
    Replicate,
    /// Each rank has other shards of the same weights.
    Shard,
    /// Each rank gets other examples.
    Data,
    /// Each rank gets other tokens of the same examples.
    Context,
    /// Each rank has another slice of each layer.
    Tensor,
    /// The ranks whose gradients are summed: replicate by shard, which is also data by context.
    Reduce,
}

impl Axis {
    /// Every axis.
    pub const ALL: [Self; 7] =
        [Self::Pipeline, Self::Replicate, Self::Shard, Self::Data, Self::Context, Self::Tensor, Self::Reduce];
}

impl fmt::Display for Axis {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Pipeline => "pipeline",
            Self::Replicate => "replicate",
            Self::Shard => "shard",
            Self::Data => "data",
            Self::Context => "context",
            Self::Tensor => "tensor",
            Self::Reduce => "reduce",
        })
    }
}

/// How a job asks to be divided. The processes that these leave over get other examples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Degrees {
    /// The stages of the pipeline.
    pub pipeline: usize,
    /// The processes that share each example's tokens.
    pub context: usize,
    /// The processes that share each layer.
    pub tensor: usize,
    /// The processes that share one set of shards. `None` is all that have the same weights.
    pub shard_group: Option<usize>,
}

impl Default for Degrees {
    fn default() -> Self {
        Self { pipeline: 1, context: 1, tensor: 1, shard_group: None }
    }
}

impl Degrees {
    /// The processes that work on the same examples.
    pub fn processes_per_example(&self) -> usize {
        self.pipeline.saturating_mul(self.context).saturating_mul(self.tensor)
    }
}

/// The size of each axis, known to fit the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MeshShape {
    stages: usize,
    replicas: usize,
    shards: usize,
    context: usize,
    tensor: usize,
}

impl Default for MeshShape {
    fn default() -> Self {
        Self { stages: 1, replicas: 1, shards: 1, context: 1, tensor: 1 }
    }
}

impl MeshShape {
    /// Refuses degrees that do not fit this many processes, and shows the arithmetic.
    pub fn new(processes: usize, degrees: Degrees) -> Result<Self, String> {
        let Degrees { pipeline, context, tensor, shard_group } = degrees;
        let named = [("pipeline", pipeline), ("context", context), ("tensor", tensor)];
        if let Some((name, _)) = named.iter().find(|(_, degree)| *degree == 0) {
            return Err(format!("{name} parallelism must be 1 or more, and is 0."));
        }
        if processes > MOST_PROCESSES {
            return Err(format!("a job can have at most {MOST_PROCESSES} processes, and this has {processes}."));
        }
        let per_example = degrees.processes_per_example();
        if processes == 0 || !processes.is_multiple_of(per_example) {
            return Err(format!(
                "{} needs a multiple of {per_example} processes, and the job has {processes}.",
                describe_product(&named)
            ));
        }

        let copies = processes / (pipeline * tensor);
        let shards = shard_group.unwrap_or(copies);
        if shards == 0 || !copies.is_multiple_of(shards) {
            let reason = if copies == processes {
                format!("the job's {processes} processes")
            } else {
                let divisor = describe_product(&[named[0], named[2]]);
                format!("the {copies} processes that have the same weights ({processes} ÷ {divisor})")
            };
            let possible: Vec<_> = divisors(copies).map(|size| size.to_string()).collect();
            return Err(format!(
                "a shard group of {shards} does not divide {reason}. It can be {}.",
                possible.join(" or ")
            ));
        }
        Ok(Self { stages: pipeline, replicas: copies / shards, shards, context, tensor })
    }

    /// What gives this shape on its number of processes.
    pub fn degrees(&self) -> Degrees {
        let shard_group = (self.replicas > 1).then_some(self.shards);
        Degrees { pipeline: self.stages, context: self.context, tensor: self.tensor, shard_group }
    }

    /// The ranks of the whole job.
    pub fn processes(&self) -> usize {
        self.stages * self.replicas * self.shards * self.tensor
    }

    /// The ranks in each group along an axis.
    pub fn size(&self, axis: Axis) -> usize {
        let copies = self.replicas * self.shards;
        match axis {
            Axis::Pipeline => self.stages,
            Axis::Replicate => self.replicas,
            Axis::Shard => self.shards,
            Axis::Data => copies / self.context,
            Axis::Context => self.context,
            Axis::Tensor => self.tensor,
            Axis::Reduce => copies,
        }
    }

    /// How far apart the ranks of a group are.
    pub fn stride(&self, axis: Axis) -> usize {
        match axis {
            Axis::Tensor => 1,
            Axis::Context | Axis::Shard | Axis::Reduce => self.tensor,
            Axis::Data => self.tensor * self.context,
            Axis::Replicate => self.tensor * self.shards,
            Axis::Pipeline => self.tensor * self.shards * self.replicas,
        }
    }

    /// A rank's number within its group along an axis.
    pub fn coordinate(&self, rank: usize, axis: Axis) -> usize {
        rank / self.stride(axis) % self.size(axis)
    }

    /// The ranks of one rank's group along an axis, in order.
    pub fn group(&self, rank: usize, axis: Axis) -> Vec<usize> {
        let first = rank - self.coordinate(rank, axis) * self.stride(axis);
        (0..self.size(axis)).map(|index| first + index * self.stride(axis)).collect()
    }

    /// Every group along an axis.
    pub fn groups(&self, axis: Axis) -> Vec<Vec<usize>> {
        let firsts = (0..self.processes()).filter(|rank| self.coordinate(*rank, axis) == 0);
        firsts.map(|first| self.group(first, axis)).collect()
    }

    /// Whether a rank reports its examples' loss. It ends their pipeline, and is the first of those that compute it alike.
    pub fn reports_loss(&self, rank: usize) -> bool {
        self.coordinate(rank, Axis::Pipeline) + 1 == self.stages
            && self.coordinate(rank, Axis::Context) == 0
            && self.coordinate(rank, Axis::Tensor) == 0
    }
}

/// As in `pipeline 2 × data 4 × tensor 2`. Axes of one rank are left out.
impl fmt::Display for MeshShape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let used =
            [Axis::Pipeline, Axis::Data, Axis::Context, Axis::Tensor].into_iter().filter(|axis| self.size(*axis) > 1);
        let factors: Vec<_> = used.map(|axis| format!("{axis} {}", self.size(axis))).collect();
        if factors.is_empty() {
            return formatter.write_str("one process");
        }
        formatter.write_str(&factors.join(" × "))?;
        if self.replicas > 1 {
            write!(formatter, ", in shard groups of {}", self.shards)?;
        }
        Ok(())
    }
}

/// The numbers that divide `number`, from 1 up.
pub fn divisors(number: usize) -> impl Iterator<Item = usize> + Clone {
    let small: Vec<_> = (1..=number.isqrt()).filter(|divisor| number.is_multiple_of(*divisor)).collect();
    let mut all: Vec<_> = small.iter().copied().chain(small.iter().rev().map(|divisor| number / divisor)).collect();
    all.dedup();
    all.into_iter()
}

/// As in `pipeline parallelism of 2 × tensor parallelism of 4`.
fn describe_product(degrees: &[(&str, usize)]) -> String {
    let used = degrees.iter().filter(|(_, degree)| *degree > 1);
    used.map(|(name, degree)| format!("{name} parallelism of {degree}")).collect::<Vec<_>>().join(" × ")
}
