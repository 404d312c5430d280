//! Sharing out the batches of another library's loader, by accelerate's conventions.
//!
//! A round is the batches from which each process gets one. Its examples are numbered end to end, and the numbers after
//! those stand for the examples of the epoch's first round, which fill a short last one.

use std::ops::Range;

/// One process's run of `length` items. Runs differ in length by at most one, and the longer come first.
pub fn even_run(length: usize, rank: usize, processes: usize) -> Range<usize> {
    let start = |rank: usize| rank * (length / processes) + rank.min(length % processes);
    start(rank)..start(rank + 1)
}

/// What becomes of a last round that is not whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tail {
    /// It is filled with examples from the start of the epoch.
    Filled,
    /// Some processes get fewer examples, or no batch.
    Uneven,
    /// No process gets it.
    Dropped,
}

/// How a loader's batches go to the processes.
#[derive(Clone, Copy, Debug)]
pub struct Turns {
    /// How many processes there are, at least 1.
    pub processes: usize,
    /// The loader's, unless its batches vary.
    pub batch_size: Option<usize>,
    /// Whether each batch is cut among the processes. If not, they take whole batches in turn.
    pub splits: bool,
    /// What becomes of the last round.
    pub tail: Tail,
}

impl Turns {
    /// Refuses a batch size that cannot be split.
    pub fn check(&self) -> Result<(), String> {
        let Self { processes, batch_size, splits, .. } = *self;
        match batch_size {
            _ if !splits || processes == 1 => Ok(()),
            Some(size) if size.is_multiple_of(processes) => Ok(()),
            Some(size) => Err(format!(
                "split_batches cannot cut a batch of {size} among {processes} processes. Use a multiple of {processes}."
            )),
            None => Err("split_batches needs a loader or a batch sampler that has a batch_size".to_owned()),
        }
    }

    /// How many of the loader's batches make a round.
    pub fn batches_per_round(&self) -> usize {
        if self.splits { 1 } else { self.processes }
    }

    /// The numbers of a process's examples in a round whose batches have these `sizes`, if it gets a batch.
    ///
    /// `first_sizes` are those of the epoch's first round, and are given only if this is its last.
    pub fn share(&self, rank: usize, sizes: &[usize], first_sizes: Option<&[usize]>) -> Option<Vec<usize>> {
        let batch = |sizes: &[usize], at: usize| Some(sizes.get(..at)?.iter().sum()..sizes.get(..=at)?.iter().sum());
        let examples: usize = sizes.iter().sum();
        let each = self.batch_size.map(|size| size * self.batches_per_round() / self.processes);
        let own = match each.filter(|_| self.splits) {
            Some(each) => Some(rank * each..examples.min((rank + 1) * each)).filter(|own| !own.is_empty()),
            None => batch(sizes, rank),
        };
        let is_whole =
            sizes.len() == self.batches_per_round() && each.is_none_or(|each| examples >= each * self.processes);
        let Some(first_sizes) = first_sizes.filter(|_| !is_whole && self.processes > 1) else {
            return own.map(Vec::from_iter);
        };
        match (self.tail, each) {
            (Tail::Dropped, _) => None,
            (Tail::Uneven, _) => own.map(Vec::from_iter),
            (Tail::Filled, Some(each)) => Some(filled(rank * each..(rank + 1) * each, examples, first_sizes)),
            (Tail::Filled, None) => {
                let filler = || batch(first_sizes, (rank - sizes.len()).checked_rem(first_sizes.len())?);
                own.or_else(|| filler().map(|it| examples + it.start..examples + it.end)).map(Vec::from_iter)
            }
        }
    }

    /// As [`Self::share`], for a stream that one process reads. Its last round is cut into equal parts, however small.
    pub fn share_of_stream(&self, rank: usize, sizes: &[usize], first_sizes: Option<&[usize]>) -> Option<Vec<usize>> {
        let examples: usize = sizes.iter().sum();
        let is_regular =
            sizes.len() == self.processes && (first_sizes.is_none() || sizes.iter().all(|it| *it == sizes[0]));
        if is_regular {
            return Self { batch_size: None, splits: false, ..*self }.share(rank, sizes, None);
        }
        if self.tail == Tail::Dropped && sizes.len() < self.batches_per_round() {
            return None;
        }
        let each = examples.div_ceil(self.processes);
        match first_sizes.filter(|_| self.tail != Tail::Uneven) {
            Some(first_sizes) => Some(filled(rank * each..(rank + 1) * each, examples, first_sizes)),
            None => Some(even_run(examples, rank, self.processes).collect()).filter(|own: &Vec<_>| !own.is_empty()),
        }
    }

    /// How many batches a process gets from a loader that has `batches`, of which the last has `last_size` examples.
    pub fn length(&self, rank: usize, batches: usize, last_size: usize) -> usize {
        let Some(whole_rounds) = batches.checked_sub(1).map(|before| before / self.batches_per_round()) else {
            return 0;
        };
        let mut sizes = vec![self.batch_size.unwrap_or(1); batches - whole_rounds * self.batches_per_round() - 1];
        sizes.push(last_size);
        whole_rounds + usize::from(self.share(rank, &sizes, Some(&sizes)).is_some())
    }
}

fn filled(numbers: Range<usize>, examples: usize, first_sizes: &[usize]) -> Vec<usize> {
    let fillers = first_sizes.iter().sum::<usize>().max(1);
    numbers.map(|number| number.checked_sub(examples).map_or(number, |beyond| examples + beyond % fillers)).collect()
}
