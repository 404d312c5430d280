//! The head's logits and log-probabilities from a split table, a piece of the vocabulary at a time.
//!
//! A piece is the same stretch of each rank's shard, and one all-gather makes it. Forward keeps only each token's
//! `logsumexp`. Backward computes the logits again, and reduce-scatters each piece's gradient beside the next piece's work.

use std::ops::Range;

use hasten_torch::{autocast_dtype, operator, with_grad, without_autocast};

use super::SplitTable;
use crate::distributed::Work;
use crate::distributed::shards::{all_gather_rows, padded_rows};
use crate::ops::graph::with_backward;
use crate::ops::head_loss::{CappedLogits, MIN_LOG_PROBABILITY, softcap_};
use crate::ops::matmul::add_matmul;
use crate::ops::{HeadOptions, IGNORED, LogitOffsets, linear};
use crate::{DType, Device, Result, Tensor};

/// The most elements of a piece, and the most logits at once. An accelerator needs larger ones to run at full speed.
pub fn piece_elements(device: Device) -> usize {
    if device == Device::CPU { 1 << 20 } else { 32 << 20 }
}

impl SplitTable {
    /// As [`head_log_probs`](crate::ops::head_log_probs), with this table as the weight.
    pub fn log_probs(&self, hidden_states: &Tensor, targets: &[i64], options: &HeadOptions) -> Result<Tensor> {
        let device = hidden_states.device();
        let head = Head::new(self, hidden_states, options)?;
        let targets = Targets::new(&head, targets)?;
        let (log_probs, logsumexp) = with_grad(false, || without_autocast(device, || head.forward(&targets)))?;

        let weight = self.weight.tensor();
        let mut inputs = vec![hidden_states, &weight];
        inputs.extend(options.offsets.map(|offsets| &offsets.values));
        let hidden_dtype = hidden_states.dtype();
        with_backward(&inputs, log_probs, [], move |[], grad_log_probs| {
            let grads = without_autocast(device, || head.backward(&targets, &logsumexp, &grad_log_probs))?;
            let mut grad_inputs = vec![Some(grads.hidden_states.to_dtype(hidden_dtype)?), None];
            grad_inputs.extend(grads.offsets.map(Some));
            Ok(grad_inputs)
        })
    }

    /// `hidden_states Wᵀ`, as `[tokens, vocab_size]` with no gradient.
    pub fn logits(&self, hidden_states: &Tensor) -> Result<Tensor> {
        let head = Head::new(self, hidden_states, &HeadOptions::default())?;
        with_grad(false, || without_autocast(hidden_states.device(), || head.all_logits()))
    }
}

/// One use of the table as a head.
struct Head {
    table: SplitTable,
    /// In the type that the matmuls compute in.
    hidden_states: Tensor,
    bias: Option<Tensor>,
    offsets: Option<LogitOffsets>,
    softcap: Option<f64>,
    /// Each piece's rows, counted from the start of a shard. A short shard lacks the last one.
    pieces: Vec<Range<usize>>,
}

/// A piece of the vocabulary, whole on this rank. Its logits have a column for each row of `weight`.
struct Piece {
    weight: Tensor,
    bias: Option<Tensor>,
    /// `[offsets' classes, columns]`: 1 where the column is that class.
    offset_columns: Option<Tensor>,
    /// For a piece with columns that stand for no class: minus infinity at those, and else zero.
    padding: Option<Tensor>,
}

/// Where each token's target is. All are `[tokens, 1]`.
struct Targets {
    /// -1 if the target is ignored, or is another tensor-parallel rank's.
    piece: Tensor,
    column: Tensor,
    /// 0 if the target is ignored, and else 1.
    mask: Tensor,
}

struct Gradients {
    hidden_states: Tensor,
    offsets: Option<Tensor>,
}

impl Targets {
    fn new(head: &Head, targets: &[i64]) -> Result<Self> {
        let table = &head.table;
        let mut pieces = vec![-1; targets.len()];
        let mut columns = vec![0; targets.len()];
        for (token, target) in targets.iter().enumerate().filter(|(_, target)| **target != IGNORED) {
            let id = table.check_id(*target)?;
            if table.slice.contains(&id) {
                let owner = table.owner_of(id);
                let row = id - table.ids_of(owner).start;
                let piece = row / head.pieces[0].len();
                pieces[token] = piece as i64;
                columns[token] = (owner * head.pieces[piece].len() + row - head.pieces[piece].start) as i64;
            }
        }
        let mask: Vec<_> = targets.iter().map(|target| f32::from(*target != IGNORED)).collect();
        let shape = [targets.len(), 1];
        let device = head.hidden_states.device();
        Ok(Self {
            piece: Tensor::from_slice(&pieces, &shape, device)?,
            column: Tensor::from_slice(&columns, &shape, device)?,
            mask: Tensor::from_slice(&mask, &shape, device)?,
        })
    }

    /// For these tokens, whether the target is in a piece, and its column there or else 0.
    fn in_piece(&self, piece: usize, tokens: &Range<usize>) -> Result<(Tensor, Tensor)> {
        let is_here = operator!("aten::eq.Scalar", rows_of(&self.piece, tokens)?, piece)?.remove(0);
        let columns = rows_of(&self.column, tokens)?.mul(&is_here)?;
        Ok((is_here, columns))
    }
}

impl Head {
    fn new(table: &SplitTable, hidden_states: &Tensor, options: &HeadOptions) -> Result<Self> {
        let device = hidden_states.device();
        let compute_dtype = autocast_dtype(device)?.unwrap_or(hidden_states.dtype());
        let [_, hidden_size] = hidden_states.dims()?;
        let rows_per_piece = (piece_elements(device) / (hidden_size * table.shard.size())).max(1);
        Ok(Self {
            table: table.clone(),
            hidden_states: hidden_states.detach()?.to_dtype(compute_dtype)?,
            bias: options.bias.cloned(),
            offsets: options.offsets.cloned(),
            softcap: options.softcap,
            pieces: runs(table.ids_of(0).len(), rows_per_piece),
        })
    }

    /// Each token's log-probability, and the `logsumexp` of its logits.
    fn forward(&self, targets: &Targets) -> Result<(Tensor, Tensor)> {
        let mut logsumexps = Vec::new();
        let target_logits = targets.mask.zeros_like()?;
        self.for_each_piece(|index, piece| {
            let mut of_piece = Vec::new();
            for tokens in self.token_chunks(piece) {
                let (logits, _) = self.logits(piece, &tokens)?;
                of_piece.push(logsumexp(&logits, 1)?);
                let (is_here, columns) = targets.in_piece(index, &tokens)?;
                rows_of(&target_logits, &tokens)?.add_(&logits.gather(1, &columns)?.mul(&is_here)?)?;
            }
            logsumexps.push(Tensor::cat(&of_piece, 0)?);
            Ok(())
        })?;

        // Two numbers for each token are all that the tensor-parallel ranks exchange.
        let own = Tensor::stack(&[logsumexp(&Tensor::cat(&logsumexps, 1)?, 1)?, target_logits], 0)?.unsqueeze(0)?;
        let by_rank = self.table.tp.all_gather_async(&own, "the head's sums")?.wait()?.split(&[1, 1], 1)?;
        let total = logsumexp(&by_rank[0], 0)?.flatten(0, 2)?;
        let target_logits = by_rank[1].sum_over(&[0], true)?.flatten(0, 2)?;
        let log_probs = target_logits.sub(&total)?.mul(&targets.mask)?.flatten(0, 1)?;
        Ok((log_probs, total))
    }

    fn backward(&self, targets: &Targets, logsumexp: &Tensor, grad_log_probs: &Tensor) -> Result<Gradients> {
        let device = self.hidden_states.device();
        let token_weights = grad_log_probs.unsqueeze(1)?.mul(&targets.mask)?;
        let grad_hidden = Tensor::full(&self.hidden_states.shape(), 0.0, DType::F32, device)?;
        let grad_offsets = self.offsets.as_ref().map(|offsets| offsets.values.zeros_like()).transpose()?;
        let grad_weight = self.table.gradient()?;

        // A piece's gradient is summed over the shard group while the next one's is computed.
        let mut in_flight = None;
        self.for_each_piece(|index, piece| {
            let mut grad_piece = None;
            for tokens in self.token_chunks(piece) {
                // A logit's gradient is 1 at the target, less its probability.
                let (logits, capped) = self.logits(piece, &tokens)?;
                let grad_logits = logits.sub(&rows_of(logsumexp, &tokens)?)?;
                operator!("aten::clamp_min_", grad_logits, MIN_LOG_PROBABILITY)?;
                grad_logits.exp_()?;
                let weights = rows_of(&token_weights, &tokens)?;
                grad_logits.mul_(&weights.scale(-1.0)?)?;
                let (is_here, columns) = targets.in_piece(index, &tokens)?;
                grad_logits.scatter_add_(1, &columns, &weights.mul(&is_here)?)?;
                if let Some(capped) = capped {
                    capped.backward_(&grad_logits)?;
                }

                if let Some((grad, columns)) = grad_offsets.as_ref().zip(piece.offset_columns.as_ref()) {
                    rows_of(grad, &tokens)?.add_(&grad_logits.linear(columns, None)?)?;
                }
                let grad_logits = grad_logits.to_dtype(self.hidden_states.dtype())?;
                add_matmul(Some(rows_of(&grad_hidden, &tokens)?), &grad_logits, &piece.weight)?;
                if grad_weight.is_some() {
                    let hidden_states = rows_of(&self.hidden_states, &tokens)?;
                    grad_piece = Some(add_matmul(grad_piece, &grad_logits.transpose(0, 1)?, &hidden_states)?);
                }
            }
            let Some((grad_weight, grad_piece)) = grad_weight.as_ref().zip(grad_piece) else { return Ok(()) };
            let grad_piece = grad_piece.to_dtype(grad_weight.dtype())?;
            let work = self.table.shard.reduce_scatter_async(&grad_piece, self.table.gradient_name())?;
            in_flight.replace((index, work)).map_or(Ok(()), |earlier| self.add_own_rows(earlier, grad_weight))
        })?;
        if let Some((last, grad_weight)) = in_flight.zip(grad_weight) {
            self.add_own_rows(last, &grad_weight)?;
        }

        let sum_slices = |term: Tensor| self.table.tp.all_reduce_async(&term, "the head's gradients")?.wait();
        Ok(Gradients { hidden_states: sum_slices(grad_hidden)?, offsets: grad_offsets.map(sum_slices).transpose()? })
    }

    /// Waits for the reduce-scatter of a piece's gradient, and adds this rank's rows of it to its own.
    fn add_own_rows(&self, (index, reduction): (usize, Work), grad_weight: &Tensor) -> Result<()> {
        let sum = reduction.wait()?;
        let rows = self.own_rows(index);
        rows_of(grad_weight, &rows)?.add_(&sum.narrow(0, 0, rows.len())?.to(grad_weight.device(), sum.dtype())?)
    }

    fn all_logits(&self) -> Result<Tensor> {
        let table = &self.table;
        // The columns of each shard, with the classes first so that the ranks' slices can be joined.
        let mut by_owner = vec![Vec::new(); table.shard.size()];
        self.for_each_piece(|index, piece| {
            let logits = linear(&self.hidden_states, &piece.weight, None)?.transpose(0, 1)?;
            let rows = self.pieces[index].len();
            for (owner, parts) in by_owner.iter_mut().enumerate() {
                parts.push(logits.narrow(0, owner * rows, self.rows_of_owner(index, owner).len())?);
            }
            Ok(())
        })?;
        let slice = Tensor::cat(&by_owner.concat(), 0)?;
        all_gather_rows(&table.tp, &slice, table.weight.shape()[0], "the logits")?.transpose(0, 1)?.contiguous()
    }

    /// The next piece travels while `body` works on this one.
    fn for_each_piece(&self, mut body: impl FnMut(usize, &Piece) -> Result<()>) -> Result<()> {
        let mut next = Some(self.start_gathering(0)?);
        let mut index = 0;
        while let Some(work) = next.take() {
            let weight = work.wait()?;
            if index + 1 < self.pieces.len() {
                next = Some(self.start_gathering(index + 1)?);
            }
            body(index, &self.piece(index, &weight)?)?;
            index += 1;
        }
        Ok(())
    }

    fn start_gathering(&self, index: usize) -> Result<Work> {
        let rows = rows_of(&self.table.weight.tensor().detach()?, &self.own_rows(index))?;
        // A frozen table may be in fewer bits than the matmuls.
        let dtype = std::cmp::min_by_key(self.hidden_states.dtype(), rows.dtype(), |dtype| dtype.size());
        let rows = padded_rows(&rows.to(self.hidden_states.device(), dtype)?, self.pieces[index].len())?;
        self.table.shard.all_gather_async(&rows, format_args!("a piece of {}", self.table.weight.name()))
    }

    fn own_rows(&self, index: usize) -> Range<usize> {
        self.rows_of_owner(index, self.table.shard.rank())
    }

    fn rows_of_owner(&self, index: usize, owner: usize) -> Range<usize> {
        self.pieces[index].start..self.pieces[index].end.min(self.table.ids_of(owner).len())
    }

    fn piece(&self, index: usize, weight: &Tensor) -> Result<Piece> {
        let device = weight.device();
        let mut classes = Vec::new();
        for owner in 0..self.table.shard.size() {
            let first_id = self.table.ids_of(owner).start;
            classes.extend(self.rows_of_owner(index, owner).map(|row| (first_id + row) as i64));
            classes.resize((owner + 1) * self.pieces[index].len(), -1);
        }
        let upload = |values: &[i64]| Tensor::from_slice(values, &[values.len()], device);

        let weight = weight.to_dtype(self.hidden_states.dtype())?;
        let mut piece = Piece { weight, bias: None, offset_columns: None, padding: None };
        if let Some(bias) = &self.bias {
            let valid: Vec<_> = classes.iter().map(|class| *class.max(&0)).collect();
            piece.bias = Some(bias.flatten(0, -1)?.index_select(0, &upload(&valid)?)?);
        }
        if let Some(offsets) = &self.offsets {
            let is_class = offsets.classes.unsqueeze(1)?.equal_to(&upload(&classes)?)?;
            piece.offset_columns = Some(is_class.to_dtype(DType::F32)?);
        }
        if classes.contains(&-1) {
            let values: Vec<_> = classes.iter().map(|class| if *class < 0 { f32::NEG_INFINITY } else { 0.0 }).collect();
            piece.padding = Some(Tensor::from_slice(&values, &[values.len()], device)?);
        }
        Ok(piece)
    }

    fn token_chunks(&self, piece: &Piece) -> Vec<Range<usize>> {
        let most_tokens = (piece_elements(piece.weight.device()) / piece.weight.shape()[0]).max(1);
        runs(self.hidden_states.shape()[0], most_tokens)
    }

    /// A piece's logits for these tokens in 32 bits, and what backward needs of any soft cap.
    fn logits(&self, piece: &Piece, tokens: &Range<usize>) -> Result<(Tensor, Option<CappedLogits>)> {
        let logits = linear(&rows_of(&self.hidden_states, tokens)?, &piece.weight, None)?.to_dtype(DType::F32)?;
        if let Some((offsets, columns)) = self.offsets.as_ref().zip(piece.offset_columns.as_ref()) {
            logits.addmm_(&rows_of(&offsets.values, tokens)?.to_dtype(DType::F32)?, columns, 1.0)?;
        }
        if let Some(bias) = &piece.bias {
            logits.add_(bias)?;
        }
        let mut capped = None;
        if let Some(cap) = self.softcap {
            softcap_(&logits, cap)?;
            capped = Some(CappedLogits::new(logits.clone(), cap));
        }
        match &piece.padding {
            Some(padding) => Ok((logits.add(padding)?, capped)),
            None => Ok((logits, capped)),
        }
    }
}

/// `0..length` in runs of at most `most`.
fn runs(length: usize, most: usize) -> Vec<Range<usize>> {
    (0..length).step_by(most).map(|start| start..length.min(start + most)).collect()
}

fn rows_of(tensor: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
    tensor.narrow(0, rows.start, rows.len())
}

/// It keeps the dimension.
fn logsumexp(tensor: &Tensor, dim: i64) -> Result<Tensor> {
    Ok(operator!("aten::logsumexp", tensor, [dim], true)?.remove(0))
}
