//! What people call the languages that translation models know.

/// M2M100's codes, in the order of their ids, each with NLLB's code and the English name.
const M2M100: &str = "\
    af afr afrikaans, am amh amharic, ar arb arabic, ast ast asturian, az azj azerbaijani, ba bak bashkir, \
    be bel belarusian, bg bul bulgarian, bn ben bengali, br bre breton, bs bos bosnian, ca cat catalan, \
    ceb ceb cebuano, cs ces czech, cy cym welsh, da dan danish, de deu german, el ell greek, en eng english, \
    es spa spanish, et est estonian, fa pes persian, ff fuv fulah, fi fin finnish, fr fra french, fy fry frisian, \
    ga gle irish, gd gla gaelic, gl glg galician, gu guj gujarati, ha hau hausa, he heb hebrew, hi hin hindi, \
    hr hrv croatian, ht hat haitian, hu hun hungarian, hy hye armenian, id ind indonesian, ig ibo igbo, \
    ilo ilo ilocano, is isl icelandic, it ita italian, ja jpn japanese, jv jav javanese, ka kat georgian, \
    kk kaz kazakh, km khm khmer, kn kan kannada, ko kor korean, lb ltz luxembourgish, lg lug ganda, ln lin lingala, \
    lo lao lao, lt lit lithuanian, lv lvs latvian, mg plt malagasy, mk mkd macedonian, ml mal malayalam, \
    mn khk mongolian, mr mar marathi, ms zsm malay, my mya burmese, ne npi nepali, nl nld dutch, no nob norwegian, \
    ns nso sepedi, oc oci occitan, or ory odia, pa pan punjabi, pl pol polish, ps pbt pashto, pt por portuguese, \
    ro ron romanian, ru rus russian, sd snd sindhi, si sin sinhala, sk slk slovak, sl slv slovenian, so som somali, \
    sq als albanian, sr srp serbian, ss ssw swati, su sun sundanese, sv swe swedish, sw swh swahili, ta tam tamil, \
    th tha thai, tl tgl tagalog, tn tsn tswana, tr tur turkish, uk ukr ukrainian, ur urd urdu, uz uzn uzbek, \
    vi vie vietnamese, wo wol wolof, xh xho xhosa, yi ydd yiddish, yo yor yoruba, zh zho chinese, zu zul zulu";

/// Languages that only NLLB has, and further names for some above.
const OTHERS: &str = "\
    as asm assamese, bo bod tibetan, eo epo esperanto, eu eus basque, fo fao faroese, gn grn guarani, ku kmr kurdish, \
    ky kir kyrgyz, mi mri maori, mt mlt maltese, nb nob bokmal, nn nno nynorsk, om gaz oromo, qu quy quechua, \
    rw kin kinyarwanda, sa san sanskrit, sn sna shona, te tel telugu, tg tgk tajik, ti tir tigrinya, tk tuk turkmen, \
    tt tat tatar, ug uig uyghur, yue cantonese, ara arb, fas pes farsi, fre fra, ger deu, fil tgl filipino, \
    swa swh, cmn zho mandarin";

pub(super) fn m2m100_codes() -> impl Iterator<Item = &'static str> {
    M2M100.split(", ").filter_map(|names| names.split(' ').next())
}

/// Every name of the language with this code, in lower case.
pub(super) fn names_of(code: &str) -> impl Iterator<Item = &'static str> {
    let languages = M2M100.split(", ").chain(OTHERS.split(", ")).map(|names| names.split(' '));
    languages.filter(move |names| names.clone().any(|name| name == code)).flatten()
}
