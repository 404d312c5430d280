//! Scores for classification and regression.

use std::collections::BTreeMap;

/// The share of right predictions, from 0 to 1. With none at all it is 0.
pub fn accuracy(predicted: &[usize], expected: &[usize]) -> f64 {
    exact_match(predicted, expected)
}

/// The same for predictions of any kind, such as sets of labels, each of which is right only as a whole.
pub fn exact_match<T: PartialEq>(predicted: &[T], expected: &[T]) -> f64 {
    let pairs = predicted.iter().zip(expected);
    let count = pairs.len().max(1);
    pairs.filter(|(predicted, expected)| predicted == expected).count() as f64 / count as f64
}

/// The mean F1, from 0 to 1, of the classes that occur in either list, as in scikit-learn.
pub fn macro_f1(predicted: &[usize], expected: &[usize]) -> f64 {
    // A class's F1 is the share of its mentions, in both lists, where they agree.
    let mut classes = BTreeMap::<usize, (f64, f64)>::new();
    for (&predicted, &expected) in predicted.iter().zip(expected) {
        for class in [predicted, expected] {
            let (agreements, mentions) = classes.entry(class).or_default();
            *agreements += f64::from(predicted == expected);
            *mentions += 1.0;
        }
    }
    classes.values().fold(0.0, |sum, (agreements, mentions)| sum + agreements / mentions) / classes.len().max(1) as f64
}

/// Pearson's correlation, from -1 to 1. It is NaN unless both lists vary.
pub fn pearson(predicted: &[f64], expected: &[f64]) -> f64 {
    let count = predicted.len().min(expected.len());
    let [predicted, expected] = [predicted, expected].map(|values| centred(&values[..count]));
    let dot = |left: &[f64], right: &[f64]| left.iter().zip(right).map(|(left, right)| left * right).sum::<f64>();
    let lengths = dot(&predicted, &predicted).sqrt() * dot(&expected, &expected).sqrt();
    (dot(&predicted, &expected) / lengths).clamp(-1.0, 1.0)
}

/// Measures from the first value, so that a constant list gives exact zeros and not the rounding of its mean.
fn centred(values: &[f64]) -> Vec<f64> {
    let shifted = values.iter().map(|value| value - values[0]);
    let mean = shifted.clone().sum::<f64>() / values.len() as f64;
    shifted.map(|value| value - mean).collect()
}
