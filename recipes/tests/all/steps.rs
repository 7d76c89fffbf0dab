//! Which examples and which learning rate each step gets.

use rpipe_recipes::Dataset;
use serde_json::json;

use crate::fixture::{Job, LIMITS, all, refused};

/// Rows whose first token is their number.
fn numbered(count: u32, overrides: &[&str]) -> Dataset {
    let rows: Vec<_> = (0..count).map(|row| json!({ "input_ids": [row, 0] })).collect();
    Job::bare().dataset(&rows, overrides).unwrap()
}

fn run(dataset: &Dataset) -> Vec<Vec<u32>> {
    let rows = |step| dataset.batch(step).iter().map(|example| example.input_ids[0]).collect();
    (1..=dataset.steps()).map(rows).collect()
}

#[test]
fn an_epochs_last_step_takes_what_is_left() {
    let plan = |length| run(&numbered(5, &["train.batch_size=4", "data.shuffle=false", length]));
    assert_eq!(plan("train.epochs=1"), [&[0, 1, 2, 3][..], &[4]]);
    assert_eq!(plan("train.steps=3"), [&[0, 1, 2, 3][..], &[4], &[0, 1, 2, 3]]);
    assert_eq!(plan("train.epochs=1.2"), plan("train.steps=3"));
}

#[test]
fn each_epoch_has_every_example_once() {
    for count in [1, 2, 17, 100] {
        let dataset = numbered(count, &["train.batch_size=7", "train.epochs=3"]);
        for epoch in run(&dataset).chunks(dataset.steps_per_epoch() as usize) {
            let mut rows = epoch.concat();
            rows.sort();
            assert_eq!(rows, (0..count).collect::<Vec<_>>());
        }
    }
}

/// Saved runs depend on these very numbers.
#[test]
fn the_shuffle_never_changes() {
    let order = |seed| run(&numbered(10, &["train.epochs=2", seed]));
    assert_eq!(
        order("train.seed=42"),
        [[6, 3, 8, 2, 9, 7, 4, 5, 1, 0], [4, 7, 6, 3, 8, 0, 1, 2, 5, 9]]
    );
    assert_ne!(order("train.seed=43"), order("train.seed=42"));
}

#[test]
fn the_shuffle_favours_no_example() {
    let mut first = [0; 5];
    for rows in run(&numbered(5, &["train.epochs=2000"])) {
        first[rows[0] as usize] += 1;
    }
    assert!(first.iter().all(|count| (340..460).contains(count)), "{first:?}");
}

/// The rates that transformers 5.27's Trainer gave its optimizer, over 6 steps with a peak of 1.
#[test]
fn learning_rates_are_the_trainers() {
    let cases: [(&str, &str, [f64; 6]); 4] = [
        ("cosine", "train.warmup_ratio=0.2", [0.0, 0.5, 1.0, 0.8535533906, 0.5, 0.1464466094]),
        ("cosine", "train.warmup_steps=0", [1.0, 0.9330127019, 0.75, 0.5, 0.25, 0.0669872981]),
        ("linear", "train.warmup_steps=2", [0.0, 0.5, 1.0, 0.75, 0.5, 0.25]),
        ("constant", "train.warmup_steps=3", [0.0, 0.3333333333, 0.6666666667, 1.0, 1.0, 1.0]),
    ];
    for (schedule, warmup, rates) in cases {
        let schedule = format!("train.lr_schedule={schedule}");
        let train =
            Job::bare().recipe(&[&schedule, warmup, "train.learning_rate=1"]).unwrap().train;
        for (step, expected) in (1..).zip(rates) {
            let rate = train.learning_rate_at(step, 6);
            assert!((rate - expected).abs() < 1e-9, "{schedule}, step {step}: {rate}");
        }
    }
}

#[test]
fn random_rows_are_full_seeded_and_need_no_tokenizer() {
    let random = |extra| {
        let size = ["data.max_length=50", "train.batch_size=3", "train.steps=4"];
        Job::bare().load(&[&size[..], &["data.train=random", extra]].concat())
    };
    let dataset = random("train.seed=1").unwrap();
    let counts = dataset.counts();
    assert_eq!((counts.examples, counts.tokens, counts.target_tokens), (12, 600, 588));
    let ids = || dataset.examples().flat_map(|example| example.input_ids);
    assert_eq!((dataset.examples().len(), ids().count()), (12, 600));
    assert!(ids().all(|id| (id as usize) < LIMITS.vocab_size));
    assert!(ids().collect::<std::collections::HashSet<_>>().len() > 100);
    assert_eq!(all(&dataset), all(&random("train.seed=1").unwrap()));
    assert_ne!(all(&dataset), all(&random("train.seed=2").unwrap()));
    assert_eq!(dataset.tokenizer_files(), []);
    refused(random("train.batch_size=1000000000"), "random rows", "lower");
}
