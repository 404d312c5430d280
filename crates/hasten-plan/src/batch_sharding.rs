//! Sharding the batches of another library's loader, as accelerate's `BatchSamplerShard` and `DataLoaderDispatcher` do.
//!
//! A round is the batches from which each process gets one. Its examples are numbered end to end, and the numbers after
//! those stand for the examples of the epoch's first round, which fill a short last one.

use std::ops::Range;

/// One process's range of `length` items. Ranges differ in length by at most one, and the longer come first.
pub fn even_range(length: usize, rank: usize, num_processes: usize) -> Range<usize> {
    let start = |rank: usize| rank * (length / num_processes) + rank.min(length % num_processes);
    start(rank)..start(rank + 1)
}

/// What becomes of a last round that is not whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LastRound {
    /// The round is filled with examples from the start of the epoch, as with `even_batches`.
    Filled,
    /// Some processes get fewer examples, or no batch.
    Uneven,
    /// No process gets the round, as with `drop_last`.
    Dropped,
}

/// How a loader's batches go to the processes.
#[derive(Clone, Copy, Debug)]
pub struct BatchSharding {
    /// How many processes there are, at least 1.
    pub num_processes: usize,
    /// The loader's batch size, unless its batches vary.
    pub batch_size: Option<usize>,
    /// Whether each batch is cut among the processes. If not, they take whole batches in turn.
    pub split_batches: bool,
    /// What becomes of the last round.
    pub last_round: LastRound,
}

impl BatchSharding {
    /// Refuses a batch size that cannot be split.
    pub fn check(&self) -> Result<(), String> {
        let Self { num_processes, batch_size, split_batches, .. } = *self;
        if !split_batches || num_processes == 1 {
            return Ok(());
        }
        match batch_size {
            Some(size) if size.is_multiple_of(num_processes) => Ok(()),
            Some(size) => Err(format!(
                "split_batches cannot cut a batch of {size} among {num_processes} processes. Use a multiple of \
                 {num_processes}."
            )),
            None => Err("split_batches needs a loader or a batch sampler that has a batch_size".to_owned()),
        }
    }

    /// How many of the loader's batches make a round.
    pub fn batches_per_round(&self) -> usize {
        if self.split_batches { 1 } else { self.num_processes }
    }

    /// The indices of a process's examples in a round whose batches have these `sizes`, if it gets a batch.
    ///
    /// `first_sizes` are the sizes in the epoch's first round, and are given only if this round is its last.
    pub fn shard(&self, rank: usize, sizes: &[usize], first_sizes: Option<&[usize]>) -> Option<Vec<usize>> {
        let examples: usize = sizes.iter().sum();
        let per_process = self.batch_size.map(|size| size * self.batches_per_round() / self.num_processes);
        let unfilled = if self.split_batches
            && let Some(per_process) = per_process
        {
            non_empty(rank * per_process..examples.min((rank + 1) * per_process))
        } else {
            batch_range(sizes, rank).map(Vec::from_iter)
        };

        let is_whole = sizes.len() == self.batches_per_round()
            && per_process.is_none_or(|per_process| examples >= per_process * self.num_processes);
        if is_whole || self.num_processes <= 1 {
            return unfilled;
        }
        let Some(first_sizes) = first_sizes else { return unfilled };
        match self.last_round {
            LastRound::Dropped => None,
            LastRound::Uneven => unfilled,
            LastRound::Filled => {
                if let Some(per_process) = per_process {
                    return Some(filled(rank * per_process..(rank + 1) * per_process, examples, first_sizes));
                }
                if unfilled.is_some() {
                    return unfilled;
                }
                // Batches vary in size, so a process that has none gets a whole one of the first round.
                let filler = batch_range(first_sizes, (rank - sizes.len()).checked_rem(first_sizes.len())?)?;
                Some((examples + filler.start..examples + filler.end).collect())
            }
        }
    }

    /// As [`Self::shard`], for a stream that one process reads. Its last round is cut into equal parts, however small.
    pub fn shard_dispatched(&self, rank: usize, sizes: &[usize], first_sizes: Option<&[usize]>) -> Option<Vec<usize>> {
        let examples: usize = sizes.iter().sum();
        let is_regular =
            sizes.len() == self.num_processes && (first_sizes.is_none() || sizes.iter().all(|size| *size == sizes[0]));
        if is_regular {
            return Self { batch_size: None, split_batches: false, ..*self }.shard(rank, sizes, None);
        }
        if self.last_round == LastRound::Dropped && sizes.len() < self.batches_per_round() {
            return None;
        }
        if self.last_round != LastRound::Uneven
            && let Some(first_sizes) = first_sizes
        {
            let per_process = examples.div_ceil(self.num_processes);
            return Some(filled(rank * per_process..(rank + 1) * per_process, examples, first_sizes));
        }
        non_empty(even_range(examples, rank, self.num_processes))
    }

    /// How many batches a process gets from a loader that has `batches`, of which the last has `last_size` examples.
    pub fn num_batches(&self, rank: usize, batches: usize, last_size: usize) -> usize {
        if batches == 0 {
            return 0;
        }
        let whole_rounds = (batches - 1) / self.batches_per_round();
        let mut sizes = vec![self.batch_size.unwrap_or(1); batches - whole_rounds * self.batches_per_round() - 1];
        sizes.push(last_size);
        whole_rounds + usize::from(self.shard(rank, &sizes, Some(&sizes)).is_some())
    }
}

/// The indices of the examples of a round's batch, if the round has that batch.
fn batch_range(sizes: &[usize], batch: usize) -> Option<Range<usize>> {
    let size = sizes.get(batch)?;
    let start: usize = sizes[..batch].iter().sum();
    Some(start..start + size)
}

fn non_empty(indices: Range<usize>) -> Option<Vec<usize>> {
    if indices.is_empty() { None } else { Some(indices.collect()) }
}

/// Indices beyond the round's `examples` wrap around within the first round.
fn filled(indices: Range<usize>, examples: usize, first_sizes: &[usize]) -> Vec<usize> {
    let fillers = first_sizes.iter().sum::<usize>().max(1);
    indices.map(|index| if index < examples { index } else { examples + (index - examples) % fillers }).collect()
}
