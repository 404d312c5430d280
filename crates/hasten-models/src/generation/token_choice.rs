//! From `[sequences, vocab_size]` scores to tokens, on the scores' device. Each choice reads from it once.

use hasten::internal::derive_seed;
use hasten::torch::{operator, without_autocast};
use hasten::{DType, Error, Result, Tensor};

use super::Generation;

/// About the square root of a vocabulary.
const MAX_BLOCK_SIZE: usize = 256;

#[derive(Clone, Copy)]
pub(super) struct ScoredToken {
    pub(super) token: u32,
    pub(super) score: f32,
}

/// Of equal scores, the lowest token wins.
pub(super) fn likeliest_tokens(scores: &Tensor) -> Result<Vec<u32>> {
    let best = operator!("aten::max.dim", scores, 1_i64, true)?;
    Ok(read(&best[0], &best[1])?.into_iter().map(|row| row[0].token).collect())
}

/// Each row's `k` highest scores, best first. Of equal scores, the lower token comes first.
pub(super) fn top_k(scores: &Tensor, k: usize) -> Result<Vec<Vec<ScoredToken>>> {
    let (scores, tokens) = sorted_candidates(scores, k)?;
    read(&scores, &tokens)
}

/// Samples after temperature, top-k, top-p and min-p, in transformers' order, with a seed for each row.
///
/// Top-p is from Holtzman et al., 2020, "The Curious Case of Neural Text Degeneration".
pub(super) fn draw_tokens(scores: &Tensor, seeds: &[u64], options: &Generation) -> Result<Vec<u32>> {
    let [_, vocab_size] = scores.dims()?;
    let device = scores.device();
    without_autocast(device, || {
        // Sorting a whole vocabulary would cost more than a small model's step, and only top-p needs it.
        let (scores, tokens) = if options.top_k == 0 && options.top_p >= 1.0 {
            (scores.clone(), None)
        } else {
            let (scores, tokens) =
                sorted_candidates(scores, if options.top_k == 0 { vocab_size } else { options.top_k })?;
            (scores, Some(tokens))
        };
        // Each weight is a probability over the likeliest token's, which is what `min_p` bounds.
        let best_scores = operator!("aten::amax", scores, [1_i64], true)?.remove(0);
        let mut weights = scores.sub(&best_scores)?;
        weights.scale_(options.temperature.recip().min(f32::MAX.into()))?;
        weights.exp_()?;
        if options.top_p < 1.0 {
            let nucleus_mass = weights.sum_over(&[1], true)?.scale(options.top_p)?;
            let mass_before = cumulative_sum(&weights)?.sub(&weights)?;
            let is_beyond = operator!("aten::gt.Tensor", mass_before, nucleus_mass)?.remove(0);
            weights = weights.masked_fill(&is_beyond, 0.0)?;
        }
        if options.min_p > 0.0 {
            weights = weights.masked_fill(&operator!("aten::lt.Scalar", weights, options.min_p.min(1.0))?[0], 0.0)?;
        }

        let drawn = draw_columns(&weights, seeds)?;
        let chosen = match tokens {
            Some(tokens) => tokens.gather(1, &drawn)?,
            None => drawn,
        };
        Ok(read(&best_scores, &chosen)?.into_iter().map(|row| row[0].token).collect())
    })
}

/// Draws a column of each row in proportion to its weight, as `[rows, 1]`.
///
/// The winner has the largest weight over an exponential variate, which is the Gumbel-max trick. A logit's last bit, which
/// can depend on the rest of the batch, then matters only in a near tie of the best two. A draw from cumulative sums
/// would change whenever it fell near any of a vocabulary's boundaries. A block is drawn first and then a column of it,
/// so that a row needs few variates.
fn draw_columns(weights: &Tensor, seeds: &[u64]) -> Result<Tensor> {
    let [rows, columns] = weights.dims()?;
    let block_size = columns.min(MAX_BLOCK_SIZE);
    let num_blocks = columns.div_ceil(block_size);
    let mut blocks = weights.clone();
    if num_blocks * block_size > columns {
        blocks = operator!("aten::constant_pad_nd", weights, [0, num_blocks * block_size - columns])?.remove(0);
    }
    let blocks = blocks.unflatten(1, &[num_blocks, block_size])?;

    let per_row = num_blocks + block_size;
    let variates: Vec<f32> =
        seeds.iter().flat_map(|seed| (0..per_row).map(|index| exponential(derive_seed(*seed, index as u64)))).collect();
    let variates = Tensor::from_slice(&variates, &[rows, per_row], weights.device())?;
    let winners = |weights: &Tensor, first_variate: usize| {
        let ratios = weights.div(&variates.narrow(1, first_variate, weights.shape()[1])?)?;
        Ok::<_, Error>(operator!("aten::argmax", ratios, 1_i64, true)?.remove(0))
    };

    let block = winners(&blocks.sum_over(&[2], false)?, 0)?;
    let block_index = operator!("aten::expand", block.unsqueeze(2)?, [rows, 1, block_size])?.remove(0);
    let column = winners(&blocks.gather(1, &block_index)?.flatten(1, 2)?, num_blocks)?;
    Ok(operator!("aten::add.Tensor", column, block, block_size)?.remove(0))
}

/// An exponential variate, which is never 0.
fn exponential(bits: u64) -> f32 {
    let uniform = ((bits >> 12) as f64 + 0.5) / (1_u64 << 52) as f64;
    -uniform.ln() as f32
}

fn cumulative_sum(weights: &Tensor) -> Result<Tensor> {
    Ok(operator!("aten::cumsum", weights, 1_i64)?.remove(0))
}

/// The scores and the tokens of each row's best `k`. A NaN counts as the best.
fn sorted_candidates(scores: &Tensor, k: usize) -> Result<(Tensor, Tensor)> {
    let stable = true;
    let descending = true;
    let best_first = |scores: &Tensor| operator!("aten::sort.stable", scores, stable, 1_i64, descending);
    if k >= scores.shape()[1] {
        let mut sorted = best_first(scores)?;
        return Ok((sorted.remove(0), sorted.remove(0)));
    }
    // `topk` leaves equal scores in any order, and 16-bit logits have many.
    let unordered = operator!("aten::topk", scores, k, 1_i64)?.remove(1);
    let tokens = operator!("aten::sort", unordered, 1_i64)?.remove(0);
    let mut sorted = best_first(&scores.gather(1, &tokens)?)?;
    Ok((sorted.remove(0), tokens.gather(1, &sorted[0])?))
}

/// Brings scores and their tokens to the host in one copy. A float holds any token exactly.
fn read(scores: &Tensor, tokens: &Tensor) -> Result<Vec<Vec<ScoredToken>>> {
    let [_, k] = scores.dims()?;
    let values: Vec<f32> = Tensor::cat(&[scores.clone(), tokens.to_dtype(DType::F32)?], 1)?.to_vec()?;
    if values.iter().any(|value| value.is_nan()) {
        return Err(Error::Other(
            "the model's logits are not numbers. Check its weights, or use a wider precision.".into(),
        ));
    }
    let row = |values: &[f32]| {
        let (scores, tokens) = values.split_at(k);
        scores.iter().zip(tokens).map(|(&score, &token)| ScoredToken { token: token as u32, score }).collect()
    };
    Ok(values.chunks(2 * k).map(row).collect())
}

#[cfg(test)]
mod tests {
    use hasten::Device;

    use super::*;

    const DRAWS: usize = 4000;
    const COLUMNS: usize = 700;

    fn draws(weights: &[f32]) -> Vec<i64> {
        let rows = Tensor::from_slice(&weights.repeat(DRAWS), &[DRAWS, COLUMNS], Device::CPU).unwrap();
        draw_columns(&rows, &(0..DRAWS as u64).collect::<Vec<_>>()).unwrap().to_vec().unwrap()
    }

    #[test]
    fn columns_of_any_block_are_drawn_by_their_weights() {
        let chances = [(0, 0.1), (255, 0.2), (256, 0.3), (699, 0.4)];
        let mut weights = [0.0; COLUMNS];
        for (column, chance) in chances {
            weights[column] = 5.0 * chance;
        }
        let drawn = draws(&weights);
        assert!(drawn.iter().all(|column| weights[*column as usize] > 0.0));
        for (column, chance) in chances {
            let share = drawn.iter().filter(|drawn| **drawn == column as i64).count() as f32 / DRAWS as f32;
            assert!((share - chance).abs() < 0.03, "column {column} was drawn in {share} of the rows");
        }
    }

    /// Cumulative sums would give another column in a tenth of the rows.
    #[test]
    fn a_slight_change_in_the_weights_seldom_changes_a_draw() {
        let flat = [1.0; COLUMNS];
        let tilted: Vec<f32> = (0..COLUMNS).map(|column| if column < COLUMNS / 2 { 1.001 } else { 1.0 }).collect();
        let changed = draws(&flat).into_iter().zip(draws(&tilted)).filter(|(before, after)| before != after).count();
        assert!(changed < DRAWS / 200, "{changed} draws changed");
    }
}
