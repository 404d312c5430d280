//! Choosing BLEU's tokenizer from the script of the references.

use super::ngrams::is_space;
use super::tokenizers::BleuTokenizer;

impl BleuTokenizer {
    /// `zh` for Chinese, `char` for Japanese, Korean and the scripts without spaces, and otherwise `13a`.
    ///
    /// For Japanese and Korean sacrebleu would take MeCab, which needs its dictionaries.
    pub fn for_references(references: &[String]) -> Self {
        let characters = || references.iter().flat_map(|text| text.chars());
        let han = characters().filter(|&character| is_han(character)).count();
        let others = characters().filter(|&character| is_scored_by_character(character)).count();
        let ends_word = |character| is_space(character) || is_han(character) || is_scored_by_character(character);
        let pieces = references.iter().flat_map(|text| text.split(ends_word));
        let words = pieces.filter(|piece| piece.contains(char::is_alphabetic)).count();
        // Characters are weighed against words, so that a quoted name in either script decides nothing.
        if han + others <= words {
            Self::V13a
        } else if 10 * others >= han + others {
            // Even formal Japanese is at least a tenth kana.
            Self::Char
        } else {
            Self::Zh
        }
    }
}

fn is_han(character: char) -> bool {
    matches!(character, '\u{3400}'..='\u{9fff}' | '\u{f900}'..='\u{faff}' | '\u{20000}'..='\u{3ffff}')
}

fn is_scored_by_character(character: char) -> bool {
    matches!(
        character,
        '\u{0e00}'..='\u{109f}' // Thai, Lao, Tibetan and Myanmar
        | '\u{1780}'..='\u{17ff}' // Khmer
        | '\u{3040}'..='\u{30ff}' | '\u{ff66}'..='\u{ff9f}' // Kana
        | '\u{1100}'..='\u{11ff}' | '\u{3130}'..='\u{318f}' | '\u{ac00}'..='\u{d7af}' // Hangul
    )
}
