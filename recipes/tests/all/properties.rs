//! Recipes and data files, damaged at random from a fixed seed: each is read or refused, with a
//! message that is safe to print, and nothing panics.

use parquet::basic::Compression;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use rpipe_recipes::Error;
use serde_json::{Value, json};

use crate::files::{array, gzip, parquet_chats, table};
use crate::fixture::*;
use crate::recipe::EVERY_KEY;

/// One of `samples`, with a few stretches replaced.
fn spliced(samples: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let marks = ["", "\"", "\\", ",", "\t", "\n", "\r", "[", "]", "{", "}", "=", "\x1b", "é", "-1"];
    let splice = prop_oneof![3 => select(marks.to_vec()).prop_map(Vec::from), 1 => any::<u8>().prop_map(|b| vec![b])];
    let edits = prop::collection::vec((any::<Index>(), 0..3usize, splice), 1..4);
    (select(samples), edits).prop_map(|(mut bytes, edits)| {
        for (at, length, splice) in edits {
            let at = at.index(bytes.len());
            bytes.splice(at..bytes.len().min(at + length), splice);
        }
        bytes
    })
}

/// JSON made of the words that the readers look for, in any arrangement.
fn jumble() -> impl Strategy<Value = Value> {
    let words = json!([
        null,
        true,
        0,
        7,
        -100,
        0.5,
        "",
        "a",
        "user",
        "assistant",
        "tool",
        "function_call",
        "<end>",
        "<think>a</think>",
        "[]",
        "{}",
        "[{}]",
        "\u{FDD0}0\u{FDD1}",
        "\u{FDD0}9\u{FDD1}"
    ]);
    let keys = "role content from value weight tool_calls function_call function name arguments \
        thinking reasoning text";
    select(words.as_array().unwrap().clone()).prop_recursive(3, 12, 3, |inner| {
        let field = (select(Vec::from_iter(keys.split(' '))), inner.clone());
        prop_oneof![
            prop::collection::vec(inner, 0..3).prop_map(Value::from),
            prop::collection::vec(field, 0..4).prop_map(Value::from_iter),
        ]
    })
}

fn check_refusal(error: &Error, file: &str) {
    assert!(error.problem.contains(file) && !error.help.is_empty(), "{error:?}");
    assert!(!format!("{error}{}", error.help).contains(char::is_control), "{error:?}");
}

fn check_rows(bytes: &[u8]) {
    let job = Job::with_template(TEMPLATE);
    job.write("rows.jsonl", bytes);
    match job.load(&["data.max_length=64"]) {
        Err(error) => check_refusal(&error, "rows.jsonl"),
        Ok(dataset) => {
            for example in dataset.examples() {
                let length = example.input_ids.len();
                assert!(length <= 64 && length == example.labels.len());
                assert!(example.target_tokens() > 0);
            }
        }
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::with_cases(500) })]

    #[test]
    fn a_recipe(text in spliced(vec![EVERY_KEY.into()])) {
        let job = Job::bare();
        job.write("job.toml", text);
        match job.recipe(&[]) {
            Err(error) => check_refusal(&error, "job.toml"),
            Ok(recipe) => {
                job.write("job.toml", recipe.to_toml());
                prop_assert_eq!(job.recipe(&[]).unwrap().to_toml(), recipe.to_toml());
            }
        }
    }

    #[test]
    fn a_text_file(bytes in spliced(vec![
        table("Title\nprompt,completion", ",").into(),
        table("prompt\tcompletion", "\t").into(),
        format!("{:#}", array()).into(),
        gzip(array().to_string().as_bytes()),
    ])) {
        check_rows(&bytes);
    }

    #[test]
    fn a_parquet_file(
        mut bytes in select([Compression::UNCOMPRESSED, Compression::SNAPPY].map(parquet_chats).to_vec()),
        at: Index,
        byte: u8,
    ) {
        *at.get_mut(&mut bytes) = byte;
        check_rows(&bytes);
    }

    #[test]
    fn a_row_with_anything_in_any_field(
        place in select(vec![
            "/messages", "/messages/0", "/messages/0/content", "/messages/1/content",
            "/messages/1/role", "/messages/1/tool_calls", "/messages/1/function_call",
            "/messages/1/thinking", "/tools", "/functions", "/system", "/input_ids",
        ]),
        value in jumble(),
    ) {
        let mut row = chat(&["q", "a", "r", "b"]);
        let (parent, key) = place.rsplit_once('/').unwrap();
        match row.pointer_mut(parent).unwrap() {
            Value::Array(items) => items[0] = value,
            object => object[key] = value,
        }
        check_rows(row.to_string().as_bytes());
    }
}

#[test]
fn a_recipe_that_nests_without_end_is_refused() {
    let job = Job::bare();
    job.write("job.toml", format!("model.template_args.a = {}", "[".repeat(100_000)));
    refused(job.recipe(&[]), "job.toml:1: not valid TOML", "");
}
