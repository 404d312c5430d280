//! Noticing a last row that sums up a column, as people add in spreadsheets.

use crate::row::Position;

/// Fewer numbers than this add up to the next one by chance, as the classes 1, 1 and 2 do.
const FEWEST_TERMS: usize = 3;
/// The relative error of a sum that a spreadsheet has rounded.
const TOLERANCE: f64 = 1e-9;

#[derive(Clone, Copy, Default)]
struct Sum {
    value: f64,
    nonzero_terms: usize,
}

pub(super) struct Totals {
    sums: Vec<Sum>,
    /// The latest row and one of its columns, if that cell is the sum of those above it.
    found: Option<(Position, usize)>,
}

impl Totals {
    pub(super) fn new(columns: usize) -> Self {
        Self { sums: vec![Sum::default(); columns], found: None }
    }

    pub(super) fn add(&mut self, position: Position, cells: &[String]) {
        self.found = None;
        for (index, (sum, cell)) in self.sums.iter_mut().zip(cells).enumerate() {
            let Ok(number) = cell.trim().parse::<f64>() else { continue };
            if !number.is_normal() {
                continue;
            }
            if sum.nonzero_terms >= FEWEST_TERMS && (number - sum.value).abs() <= TOLERANCE * number.abs() {
                self.found = Some((position, index));
            }
            sum.value += number;
            sum.nonzero_terms += 1;
        }
    }

    pub(super) fn found(&self) -> Option<(Position, usize)> {
        self.found
    }
}
