//! Parts of splits, as `datasets` writes them: `train[:10%]`, `train[-500:]`, `train+validation`.

use std::ops::Range;

/// A split, or a slice of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SplitPart {
    /// Empty in `[:100]`.
    pub split: String,
    /// `None` for all of the split.
    pub slice: Option<Slice>,
}

/// Python's `start:end`, in records or in percent. A negative bound counts from the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    start: Option<i64>,
    end: Option<i64>,
    is_percent: bool,
}

/// A slice that cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("`{text}` is no slice: {reason}. Write it as in train[:1000], train[-500:] or train[10%:20%].")]
pub struct InvalidSlice {
    text: String,
    reason: &'static str,
}

impl SplitPart {
    /// The parts that `+` joins. A name with no `[start:end]` is taken as it is.
    pub fn parse_all(text: &str) -> Result<Vec<Self>, InvalidSlice> {
        text.split('+').map(|part| Self::parse(part.trim())).collect()
    }

    fn parse(text: &str) -> Result<Self, InvalidSlice> {
        let invalid = |reason| InvalidSlice { text: text.to_owned(), reason };
        let Some((split, bounds)) = text.rsplit_once('[').filter(|(_, bounds)| bounds.contains(':')) else {
            return Ok(Self { split: text.to_owned(), slice: None });
        };
        let bounds = bounds.strip_suffix(']').ok_or(invalid("it must end with `]`"))?;
        let (start, end) = bounds.split_once(':').unwrap_or_default();
        let is_percent = bounds.contains('%');
        let bound = |text: &str| {
            let text = text.trim();
            if text.is_empty() {
                return Ok(None);
            }
            let digits = text.strip_suffix('%').unwrap_or(text).replace('_', "");
            let number: i64 = digits.parse().map_err(|_| invalid("its two bounds must be whole numbers"))?;
            if is_percent && !text.ends_with('%') && number != 0 {
                return Err(invalid("both bounds must be in percent, or neither"));
            }
            if is_percent && number.unsigned_abs() > 100 {
                return Err(invalid("a bound is beyond 100%"));
            }
            Ok(Some(number))
        };
        let slice = Slice { start: bound(start)?, end: bound(end)?, is_percent };
        Ok(Self { split: split.trim().to_owned(), slice: Some(slice) })
    }
}

impl Slice {
    /// The positions that it takes, if they do not depend on the number of records.
    pub fn fixed_range(self) -> Option<Range<usize>> {
        if self.is_percent {
            return None;
        }
        let start = usize::try_from(self.start.unwrap_or(0)).ok()?;
        let end = self.end.map_or(Ok(usize::MAX), usize::try_from).ok()?;
        Some(start..end)
    }

    /// The positions that it takes of `count` records.
    pub fn range(self, count: usize) -> Range<usize> {
        let position = |bound: i64| {
            // Python rounds a tie to the even number.
            let records =
                if self.is_percent { (bound as f64 * count as f64 / 100.0).round_ties_even() as i64 } else { bound };
            let distance = records.unsigned_abs() as usize;
            if records < 0 { count.saturating_sub(distance) } else { distance.min(count) }
        };
        self.start.map_or(0, position)..self.end.map_or(count, position)
    }
}
