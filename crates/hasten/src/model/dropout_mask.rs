//! Counter-based dropout masks: an element's fate depends on what it is, and not on where a micro-batch puts it.
//!
//! The site, and each index along each dimension, has a random odd key that is derived from the step's seed. An element's
//! hash is the product of its keys modulo 2³², which is multiply-shift hashing (Dietzfelbinger et al., 1997, "A
//! Reliable Randomized Algorithm for the Closest-Pair Problem"). All the mixing is in the keys, which are few, so an
//! element costs one multiplication and one comparison on any device.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use hasten_plan::{Bucket, derive_seed};

use crate::device::padded_size;
use crate::{DType, Device, Result, Tensor, bug};

/// The independent random streams under a step's seed.
#[derive(Clone, Copy)]
enum SeedStream {
    Sites,
    Examples,
    /// Rows that the model has not tied to examples.
    OtherRows,
    Dimensions,
    /// Draws of code that is not hasten's.
    Foreign,
}

/// Which of a step's examples a micro-batch holds.
#[derive(Clone, Default)]
pub(crate) struct MicroBatch {
    /// For each example of this replica's share, its position in the whole batch.
    pub(crate) batch_positions: Rc<[usize]>,
    pub(crate) replica: usize,
    pub(crate) replicas: usize,
    /// Where the micro-batch starts in the share.
    pub(crate) first: usize,
    /// The number of examples. `None` in a loop of the user's own, where only the model's tensors tell.
    pub(crate) examples: Option<usize>,
}

impl MicroBatch {
    /// A number that no other example of the step has.
    fn example_id(&self, example: usize) -> u64 {
        let in_share = self.first + example;
        match self.batch_positions.get(in_share) {
            Some(position) => *position as u64,
            // The example is not from the loader.
            None => 1 << 63 | (in_share * self.replicas.max(1) + self.replica) as u64,
        }
    }
}

/// How far a forward pass has come. A recomputed unit starts again from where it first did.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    /// The uses of dropout so far.
    sites: u64,
    /// Under tensor parallelism, which part of attention's heads this process is working on.
    head_shard: usize,
    head_window: Option<HeadWindow>,
}

/// Under context parallelism, the heads of that part which attention has been given.
#[derive(Clone, Copy)]
pub(crate) struct HeadWindow {
    pub(crate) first: usize,
    /// The heads of the part.
    pub(crate) of: usize,
}

/// Consecutive indices whose keys come from one seed.
type Segment = (u64, Range<usize>);

/// The masks of one micro-batch.
#[derive(Default)]
pub(crate) struct MaskSource {
    step_seed: u64,
    micro_batch: MicroBatch,
    pub(crate) cursor: Cell<Cursor>,
    max_examples: Cell<usize>,
    /// Above 1, each example is so many sequences.
    pub(crate) sequences_per_example: Cell<usize>,
    /// Sites share their keys, so that each set goes to the device once.
    cache: RefCell<HashMap<Vec<Segment>, Rc<Keys>>>,
}

impl MaskSource {
    pub(crate) fn new(step_seed: u64, micro_batch: MicroBatch) -> Self {
        Self { step_seed, micro_batch, ..Self::default() }
    }

    /// The examples that the micro-batch held, as far as is known after its forward pass.
    pub(crate) fn examples(&self) -> usize {
        self.micro_batch.examples.unwrap_or(self.max_examples.get())
    }

    pub(crate) fn set_head_shard(&self, head_shard: usize) {
        self.cursor.set(Cursor { head_shard, ..self.cursor.get() });
    }

    pub(crate) fn set_head_window(&self, head_window: Option<HeadWindow>) {
        self.cursor.set(Cursor { head_window, ..self.cursor.get() });
    }

    pub(crate) fn sites_so_far(&self) -> u64 {
        self.cursor.get().sites
    }

    /// Passes over the sites of a pipeline's earlier stages.
    pub(crate) fn skip_to_site(&self, sites: u64) {
        self.cursor.set(Cursor { sites, ..self.cursor.get() });
    }

    /// The next use of dropout in the forward pass.
    pub(crate) fn next_site(&self, rate: f64) -> Site<'_> {
        let cursor = self.cursor.get();
        self.cursor.set(Cursor { sites: cursor.sites + 1, ..cursor });
        Site { source: self, rate, key: key(self.seed(SeedStream::Sites), cursor.sites), cursor }
    }

    /// A seed that counts as a site, so that a recomputed unit gets it again. It differs between micro-batches.
    pub(crate) fn next_seed(&self) -> u64 {
        let cursor = self.cursor.get();
        self.cursor.set(Cursor { sites: cursor.sites + 1, ..cursor });
        derive_seed(derive_seed(self.seed(SeedStream::Foreign), self.micro_batch.example_id(0)), cursor.sites)
    }

    fn seed(&self, stream: SeedStream) -> u64 {
        derive_seed(self.step_seed, stream as u64)
    }

    /// A seed for each example of a tensor that has so many.
    fn example_seeds(&self, count: usize) -> Vec<u64> {
        self.max_examples.set(self.max_examples.get().max(count));
        let micro_batch = &self.micro_batch;
        let sequences = self.sequences_per_example.get();
        if sequences > 1 && micro_batch.examples.is_some_and(|examples| examples * sequences == count) {
            let seed = self.seed(SeedStream::Examples);
            let example_seed = |row: usize| derive_seed(seed, micro_batch.example_id(row / sequences));
            return (0..count).map(|row| derive_seed(example_seed(row), (row % sequences) as u64)).collect();
        }
        if micro_batch.examples.is_some_and(|examples| examples != count) {
            // The rows are not the micro-batch's examples, and can only be kept apart from other micro-batches' rows.
            let seed = derive_seed(self.seed(SeedStream::OtherRows), micro_batch.example_id(0));
            return (0..count).map(|row| derive_seed(seed, row as u64)).collect();
        }
        let seed = self.seed(SeedStream::Examples);
        (0..count).map(|example| derive_seed(seed, micro_batch.example_id(example))).collect()
    }

    fn keys(&self, segments: Vec<Segment>) -> Rc<Keys> {
        let mut cache = self.cache.borrow_mut();
        let keys = cache.entry(segments).or_insert_with_key(|segments| {
            let mut values = Vec::new();
            for (seed, indices) in segments {
                values.extend(indices.clone().map(|index| key(*seed, index as u64)));
            }
            Rc::new(Keys { values, on_device: OnceCell::new() })
        });
        Rc::clone(keys)
    }

    /// The keys of a dimension that is the same for every example, from index `first` on.
    fn dimension_keys(&self, dimension: usize, size: usize, first: usize) -> Rc<Keys> {
        let seed = derive_seed(self.seed(SeedStream::Dimensions), dimension as u64);
        self.keys(vec![(seed, first..first + size)])
    }
}

/// A key is odd, so that a product of keys loses no bits and is uniform.
fn key(seed: u64, index: u64) -> i32 {
    derive_seed(seed, index) as i32 | 1
}

/// The keys along one dimension.
pub(crate) struct Keys {
    pub(crate) values: Vec<i32>,
    on_device: OnceCell<Tensor>,
}

impl Keys {
    pub(crate) fn tensor(&self, device: Device) -> Result<Tensor> {
        if let Some(tensor) = self.on_device.get() {
            return tensor.to(device, DType::I32);
        }
        let tensor = Tensor::from_slice(&self.values, &[self.values.len()], device)?;
        Ok(self.on_device.get_or_init(|| tensor).clone())
    }
}

/// One use of dropout in a forward pass.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    source: &'a MaskSource,
    rate: f64,
    key: i32,
    cursor: Cursor,
}

impl Site<'_> {
    /// The mask of a tensor whose first dimension is the packed tokens of examples of these lengths, or else examples.
    ///
    /// It may have only `own_rows` of those tokens. Its last dimension is part `shard` of a wider one.
    pub(crate) fn mask(
        &self,
        input: &Tensor,
        lengths: Option<&[usize]>,
        own_rows: Option<&Range<usize>>,
        shard: usize,
    ) -> Result<Mask> {
        let shape = input.shape();
        let rows = shape.first().copied().unwrap_or(1);
        let lengths = match lengths {
            Some(lengths) => lengths.to_vec(),
            None => vec![1; rows],
        };
        let tokens: usize = lengths.iter().sum();
        let own_rows =
            own_rows.cloned().unwrap_or(0..if rows == tokens { rows } else { padded_size(tokens, input.device()) });
        if rows != own_rows.len() {
            bug!("dropout got {rows} tokens, but the examples' lengths add up to {tokens}");
        }
        let seeds = self.source.example_seeds(lengths.len());
        let mut segments = Vec::new();
        let mut start = 0;
        for (seed, length) in seeds.into_iter().zip(lengths) {
            let position = |row: usize| row.saturating_sub(start).min(length);
            segments.push((seed, position(own_rows.start)..position(own_rows.end)));
            start += length;
        }
        segments.push(padding(own_rows.end - tokens.clamp(own_rows.start, own_rows.end)));

        let mut dimensions = vec![self.source.keys(segments)];
        for (dimension, &size) in shape.iter().enumerate().skip(1) {
            let first = if dimension + 1 == shape.len() { shard * size } else { 0 };
            dimensions.push(self.source.dimension_keys(dimension, size, first));
        }
        Ok(self.with_keys(dimensions))
    }

    /// The mask of attention's weights in one bucket of a batch of `examples`: `[rows, num_heads, queries, keys]`.
    pub(crate) fn attention_mask(&self, examples: usize, bucket: &Bucket, num_heads: usize) -> Mask {
        let seeds = self.source.example_seeds(examples);
        let mut segments: Vec<_> = bucket.examples.iter().map(|&example| (seeds[example], 0..1)).collect();
        segments.push(padding(bucket.rows - bucket.examples.len()));
        self.with_keys(vec![
            self.source.keys(segments),
            self.head_keys(num_heads),
            self.source.dimension_keys(2, bucket.queries, 0),
            self.source.dimension_keys(3, bucket.keys, 0),
        ])
    }

    /// The same weights as `[tokens * num_heads, keys]`, for packed examples of so many queries and keys each.
    pub(crate) fn packed_attention_mask(&self, lengths: &[(usize, usize)], num_heads: usize) -> MatrixMask {
        let max_queries = lengths.iter().map(|(queries, _)| *queries).max().unwrap_or(0);
        let max_keys = lengths.iter().map(|(_, keys)| *keys).max().unwrap_or(0);
        let head_keys = self.head_keys(num_heads);
        let query_keys = self.source.dimension_keys(2, max_queries, 0);
        let mut row_keys = Vec::new();
        for (seed, &(queries, _)) in self.source.example_seeds(lengths.len()).into_iter().zip(lengths) {
            let example_query_keys =
                outer_product(&[self.key.wrapping_mul(key(seed, 0))], &query_keys.values[..queries]);
            row_keys.extend(outer_product(&example_query_keys, &head_keys.values));
        }
        let column_keys = self.source.dimension_keys(3, max_keys, 0).values.clone();
        MatrixMask { row_keys, column_keys, threshold: self.threshold(), factor: self.factor() }
    }

    fn head_keys(&self, num_heads: usize) -> Rc<Keys> {
        let window = self.cursor.head_window.unwrap_or(HeadWindow { first: 0, of: num_heads });
        self.source.dimension_keys(1, num_heads, self.cursor.head_shard * window.of + window.first)
    }

    fn with_keys(&self, dimensions: Vec<Rc<Keys>>) -> Mask {
        Mask { site_key: self.key, dimensions, threshold: self.threshold(), factor: self.factor() }
    }

    fn threshold(&self) -> i32 {
        (f64::from(i32::MIN) + self.rate * 2_f64.powi(32)) as i32
    }

    fn factor(&self) -> f64 {
        (1.0 - self.rate).recip()
    }
}

/// Rows whose results mean nothing, so that any keys will do.
fn padding(rows: usize) -> Segment {
    (0, 0..rows)
}

fn outer_product(left: &[i32], right: &[i32]) -> Vec<i32> {
    let mut products = Vec::with_capacity(left.len() * right.len());
    for left in left {
        products.extend(right.iter().map(|right| left.wrapping_mul(*right)));
    }
    products
}

/// The mask of one tensor.
pub(crate) struct Mask {
    pub(crate) site_key: i32,
    /// The keys of each dimension, of which there is at least one.
    pub(crate) dimensions: Vec<Rc<Keys>>,
    /// An element whose hash is below this is dropped.
    pub(crate) threshold: i32,
    /// Multiplies the elements that are kept.
    pub(crate) factor: f64,
}

impl Mask {
    /// With the last dimension as columns, and all the others as rows.
    pub(crate) fn to_matrix(&self) -> MatrixMask {
        let last = self.dimensions.len() - 1;
        let mut row_keys = vec![self.site_key];
        for keys in &self.dimensions[..last] {
            row_keys = outer_product(&row_keys, &keys.values);
        }
        let column_keys = self.dimensions[last].values.clone();
        MatrixMask { row_keys, column_keys, threshold: self.threshold, factor: self.factor }
    }
}

/// A [`Mask`] as the host computes it.
pub(crate) struct MatrixMask {
    pub(crate) row_keys: Vec<i32>,
    pub(crate) column_keys: Vec<i32>,
    pub(crate) threshold: i32,
    pub(crate) factor: f64,
}
