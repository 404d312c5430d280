//! The scores of each class, on one screen. Labels come last in a line, where their width moves no column.

use std::fmt;

use super::ClassScores;

const MOST_CLASSES: usize = 30;
const LARGEST_MATRIX: usize = 12;
const MOST_MISTAKES: usize = 10;
const LONGEST_LABEL: usize = 60;

/// A label on one line, with nothing that a terminal would act on or that would reorder the line.
fn shown(label: &str) -> String {
    let mut shown = String::new();
    for character in label.chars().take(LONGEST_LABEL) {
        if character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(format!("\\u{:04x}", u32::from(character)).chars());
        } else {
            shown.push(character);
        }
    }
    if label.chars().count() > LONGEST_LABEL {
        shown.push('…');
    }
    shown
}

impl fmt::Display for ClassScores {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_classes(formatter)?;
        match self.matrix(LARGEST_MATRIX) {
            Some(rows) => self.write_matrix(formatter, &rows),
            None => self.write_mistakes(formatter),
        }
    }
}

impl ClassScores {
    fn write_classes(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.classes.len() > MOST_CLASSES {
            writeln!(formatter, "The {MOST_CLASSES} of {} classes with the lowest F1:", self.classes.len())?;
        }
        write!(formatter, "Precision  Recall      F1  Support  False pos.  False neg.  Class")?;
        for class in self.at_most(MOST_CLASSES) {
            write!(
                formatter,
                "\n{:9.4}  {:6.4}  {:6.4}  {:7}  {:10}  {:10}  {}",
                class.precision(),
                class.recall(),
                class.f1(),
                class.support(),
                class.false_positives,
                class.false_negatives,
                shown(&class.label)
            )?;
        }
        Ok(())
    }

    fn write_matrix(&self, formatter: &mut fmt::Formatter<'_>, rows: &[Vec<usize>]) -> fmt::Result {
        let width = self.examples.to_string().len().max(3) + 2;
        write!(
            formatter,
            "\n\nConfusion matrix, with a row for each true class and a column for each predicted one:\n"
        )?;
        for number in 1..=rows.len() {
            write!(formatter, "{:>width$}", format!("#{number}"))?;
        }
        for (index, (row, class)) in rows.iter().zip(&self.classes).enumerate() {
            writeln!(formatter)?;
            for count in row {
                write!(formatter, "{count:width$}")?;
            }
            write!(formatter, "  #{} {}", index + 1, shown(&class.label))?;
        }
        Ok(())
    }

    fn write_mistakes(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mistakes = self.mistakes();
        if mistakes.is_empty() {
            return Ok(());
        }
        write!(formatter, "\n\nThe commonest mistakes:\nExamples  True class → predicted class")?;
        for cell in mistakes.into_iter().take(MOST_MISTAKES) {
            let expected = shown(&self.classes[cell.expected].label);
            let predicted = shown(&self.classes[cell.predicted].label);
            write!(formatter, "\n{:8}  {expected} → {predicted}", cell.count)?;
        }
        Ok(())
    }
}
