//! Language codes.

use hasten_hub::Side;

use crate::assert_refused;
use crate::formats::{format, open};

#[test]
fn a_language_is_found_by_any_of_its_names() {
    let nllb = open(&format("nllb")).unwrap();
    assert_eq!(nllb.languages(), ["deu_Latn", "eng_Latn", "fin_Latn", "fra_Latn"]);
    for word in ["fr", "French", "fra", "fra_latn", "fr-FR", "fren", "frnech"] {
        assert_eq!(nllb.near_languages(word), ["fra_Latn"], "{word}");
        assert_refused(nllb.language_token(word), &[word, "Did you mean fra_Latn?"]);
    }
    for (word, code) in [("en", "eng_Latn"), ("English", "eng_Latn"), ("de", "deu_Latn"), ("fi", "fin_Latn")] {
        assert_eq!(nllb.near_languages(word), [code]);
    }
    assert_refused(nllb.language_token("Klingon"), &["deu_Latn, eng_Latn"]);

    let m2m100 = open(&format("m2m100")).unwrap();
    assert_eq!(m2m100.languages().len(), 100);
    assert_eq!(m2m100.near_languages("fra_Latn"), ["fr"]);
    assert_eq!(m2m100.near_languages("ma").len(), 5);
}

#[test]
fn only_a_tokenizer_with_codes_needs_one() {
    assert_refused(open(&format("nllb")).unwrap().encode_side("Oui", Side::Source, None, 8), &["language", "eng_Latn"]);
    let marian = open(&format("marian")).unwrap();
    assert!(marian.languages().is_empty());
    assert_refused(marian.language_token("fr"), &["no language codes"]);
}
