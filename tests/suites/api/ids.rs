//! Ids as text.

use oxccl::UniqueId;

use crate::assert_refused;

#[test]
fn an_id_survives_a_file_or_a_c_string() {
    let id = UniqueId::new().unwrap();
    let text = id.to_string();
    assert!(text.len() < 128 && text.bytes().all(|byte| byte.is_ascii_graphic()), "{text}");
    assert_eq!(format!(" {text}\r\n").parse(), Ok(id.clone()));
    assert_ne!(UniqueId::new().unwrap(), id);
}

#[test]
fn a_malformed_id_is_refused() {
    let text = UniqueId::new().unwrap().to_string();
    let cut_short = (0..text.len()).map(|length| text[..length].to_owned());
    let with_last = |last| format!("{}{last}", &text[..text.len() - 1]);
    let spoilt = ["g", "é", "\0", "00", "0-"].map(with_last);
    for malformed in cut_short.chain(spoilt).chain([text.repeat(2)]) {
        assert_refused(malformed.parse::<UniqueId>(), "this is not a whole oxccl id");
    }
}

#[test]
fn an_id_from_another_version_says_so() {
    assert_refused(
        "oxccl9-anything".parse::<UniqueId>(),
        "this id has format 9, but this oxccl reads format 1",
    );
}

#[test]
fn debug_output_leaves_the_secret_out() {
    let id = UniqueId::new().unwrap();
    let text = id.to_string();
    let secret = text.split('-').max_by_key(|field| field.len()).unwrap();
    assert!(!format!("{id:?}").contains(secret));
}
