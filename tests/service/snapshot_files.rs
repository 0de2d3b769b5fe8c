//! Snapshot files as people and tools leave them.

use std::fs;

use seedbank::ErrorKind::InvalidSnapshot;
use seedbank::Snapshot;
use seedbank::internal::differences;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::harness::*;

fn text() -> String {
    fs::read_to_string(data_file("v1/snapshot.json")).unwrap()
}

fn edited(pointer: &str, value: Value) -> Value {
    let mut document: Value = serde_json::from_str(&text()).unwrap();
    *document.pointer_mut(pointer).unwrap() = value;
    document
}

fn parse(document: &Value) -> seedbank::Result<Snapshot> {
    Snapshot::from_json(document.to_string().as_bytes())
}

/// Gives a document the checksum that the manual specifies. For the keys in the fixture,
/// sorted compact JSON is the RFC 8785 form.
fn signed(mut document: Value) -> Value {
    document.as_object_mut().unwrap().remove("sha256");
    document.sort_all_objects();
    document["sha256"] = hex::encode(Sha256::digest(document.to_string())).into();
    document
}

/// The JSON pointer of everything below `value`.
fn pointers(value: &Value, at: &str) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(fields) => {
            fields.iter().map(|(name, it)| (name.replace('/', "~1"), it)).collect()
        }
        Value::Array(items) => {
            items.iter().enumerate().map(|(i, it)| (i.to_string(), it)).collect()
        }
        _ => Vec::new(),
    };
    let below = |(name, child): (String, _)| {
        let pointer = format!("{at}/{name}");
        pointers(child, &pointer).into_iter().chain([pointer])
    };
    children.into_iter().flat_map(below).collect()
}

#[test]
fn reformatting_does_no_harm() {
    let text = text();
    let original: Value = serde_json::from_str(&text).unwrap();
    let with_mark = format!("\u{feff}{text}");
    let variants: [Vec<u8>; 6] = [
        signed(original.clone()).to_string().into(),
        text.replace('\n', "\r\n").into(),
        text.replace("  ", "\t").into(),
        text.replace('é', "\\u00e9").replace('/', "\\/").into(),
        with_mark.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        with_mark.into(),
    ];
    for bytes in variants {
        assert_ne!(bytes, text.as_bytes());
        assert_eq!(Snapshot::from_json(&bytes).unwrap().sha256(), original["sha256"]);
    }
}

#[test]
fn changing_or_removing_any_field_is_noticed() {
    let original: Value = serde_json::from_str(&text()).unwrap();
    for pointer in pointers(&original, "") {
        let changed = match original.pointer(&pointer).unwrap() {
            Value::String(text) => json!(format!("0{text}")),
            Value::Number(number) => json!(number.as_u64().unwrap() + 1),
            Value::Bool(flag) => json!(!flag),
            _ => json!("1"),
        };
        assert_refused(parse(&edited(&pointer, changed)), InvalidSnapshot, "");

        let (parent, name) = pointer.rsplit_once('/').unwrap();
        let mut without = original.clone();
        match without.pointer_mut(parent).unwrap() {
            Value::Object(fields) => fields.remove(&name.replace("~1", "/")).unwrap(),
            items => items.as_array_mut().unwrap().remove(name.parse().unwrap()),
        };
        assert_refused(parse(&without), InvalidSnapshot, "");
    }
}

#[test]
fn each_kind_of_bad_file_is_named() {
    let text = text();
    for length in [0, 1, 200, text.len() / 2, text.len() - 3] {
        assert_refused(
            Snapshot::from_json(&text.as_bytes()[..length]),
            InvalidSnapshot,
            "truncated",
        );
    }
    let mut newer = edited("/format_version", json!(3));
    newer["contents"] = json!("something else entirely");
    assert_refused(parse(&newer), InvalidSnapshot, "format version 3, newer");
    assert_refused(parse(&edited("/contents/root_seed", json!("1"))), InvalidSnapshot, "checksum");
    let repeated = text.replace("\"cuda\": 2", "\"cuda\": 8, \"cuda\": 2");
    assert_refused(Snapshot::from_json(repeated.as_bytes()), InvalidSnapshot, "duplicate");
    assert_refused(parse(&json!({ "a": 1 })), InvalidSnapshot, "not a snapshot");
    assert_refused(Snapshot::from_json(b"PK\x03\x04\xff"), InvalidSnapshot, "not a snapshot");
}

#[test]
fn a_right_checksum_does_not_excuse_impossible_contents() {
    let dropout = "/contents/generators/3";
    for (pointer, value, cause) in [
        (format!("{dropout}/id/name"), json!(""), "name is empty"),
        (format!("{dropout}/id/name"), json!("zero"), "appears twice"),
        (format!("{dropout}/state_index"), json!(2), "has 2 states"),
        (format!("{dropout}/states/0/cpu_engine"), json!("1 2 3"), "not 3 numbers"),
        (format!("{dropout}/states/0/offset"), json!("4"), "below the state's offset"),
        (format!("{dropout}/states/0/keys/step2~1a/count"), json!("9"), "overlap"),
        (format!("{dropout}/states/0/keys/step2~1a/alignment"), json!(0), "aligned"),
        (format!("{dropout}/states/0/retired_prefixes/0"), json!("step2"), "retired prefix"),
        ("/contents/nodes/node1/derives_as".into(), json!("node0"), "same seeds"),
        ("/derivation_version".into(), json!(2), "version 2"),
    ] {
        assert_refused(parse(&signed(edited(&pointer, value))), InvalidSnapshot, cause);
    }
}

#[test]
fn diff_names_the_field_whichever_one_differs() {
    let original = Snapshot::from_json(text().as_bytes()).unwrap();
    let dropout = "/contents/generators/3";
    let engine = "1 ".repeat(313);
    for (pointer, value, field) in [
        ("/contents/root_seed".into(), json!("1"), "root_seed"),
        ("/contents/seed_overrides/0/seed".into(), json!("1"), "seed_overrides"),
        (
            "/contents/nodes/node0/device_counts/cuda".into(),
            json!(1),
            "nodes[\"node0\"].device_counts.cuda",
        ),
        (format!("{dropout}/created_seed"), json!("1"), "created_seed"),
        (format!("{dropout}/state_index"), json!(1), "state_index"),
        (format!("{dropout}/states/1/seed"), json!("1"), "states[1].seed"),
        (format!("{dropout}/states/1/offset"), json!("1"), "states[1].offset"),
        (format!("{dropout}/states/0/cpu_engine"), json!(engine), "states[0].cpu_engine"),
        (
            format!("{dropout}/states/0/keys/step2~1a/seed"),
            json!("1"),
            "states[0].keys[\"step2/a\"]",
        ),
        (
            format!("{dropout}/states/0/retired_prefixes"),
            json!([]),
            "states[0].retired_prefixes[\"step1/\"]",
        ),
    ] {
        let found = differences(&original, &parse(&signed(edited(&pointer, value))).unwrap());
        let named: Vec<_> = (found.iter())
            .map(|it| (it.generator.as_ref().and_then(|id| id.name()), it.field.as_str()))
            .collect();
        assert_eq!(named, [(pointer.starts_with(dropout).then_some("dropout"), field)]);
    }
    assert_eq!(
        differences(&original, &parse(&signed(edited("/run", json!("other")))).unwrap()),
        []
    );
}
