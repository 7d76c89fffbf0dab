//! Rows that are held out for evaluation.

use rpipe_recipes::Eval;
use serde_json::json;

use crate::fixture::*;

#[test]
fn a_share_is_whole_rows_chosen_by_the_seed() {
    // Each document is cut into two pieces of its own letter.
    let rows = Vec::from_iter(('b'..='u').map(|c| json!({ "text": c.to_string().repeat(6) })));
    let held = |share, seed| {
        let dataset = Job::base().dataset(&rows, &["data.max_length=4", share, seed]).unwrap();
        let letters = Vec::from_iter(dataset.held_out().map(|example| example.input_ids[1]));
        assert!(letters.chunks(2).all(|pieces| pieces[0] == pieces[1]));
        assert!(dataset.batch(1).iter().all(|example| !letters.contains(&example.input_ids[1])));
        let (counts, held_out) = (dataset.counts(), dataset.outline().held_out);
        assert_eq!((counts.rows + held_out.rows, counts.examples + held_out.examples), (20, 40));
        assert_eq!((held_out.examples, held_out.longest), (letters.len(), 4));
        letters
    };
    let quarter = held("data.eval_share=0.25", "train.seed=1");
    assert_eq!(quarter.len(), 10);
    assert_eq!(quarter, held("data.eval_share=0.25", "train.seed=1"));
    assert_ne!(quarter, held("data.eval_share=0.25", "train.seed=2"));
    assert_eq!(held("data.eval_share=0.0001", "train.seed=1").len(), 2);
    assert_eq!(held("data.eval_share=0.9999", "train.seed=1").len(), 38);
    refused(Job::base().dataset(&rows[..1], &["data.eval_share=0.5"]), "one row", "data.eval");
}

#[test]
fn files_are_held_out_whole() {
    let (job, rows) = (Job::base(), [json!({ "text": "a" })]);
    assert_eq!(job.dataset(&rows, &[]).unwrap().held_out().len(), 0);
    job.write("valid.jsonl", r#"{"text": "long"}"#);
    let eval = format!("data.eval={}", job.path("valid.jsonl").display());
    let overrides = ["data.eval_share=0.5", &eval];
    let files = Eval::Files(vec![job.path("valid.jsonl")]);
    assert_eq!(job.recipe(&overrides).unwrap().data.eval, Some(files));
    let dataset = job.load(&overrides).unwrap();
    assert_eq!(Vec::from_iter(dataset.held_out().map(|e| shown(&e))), ["«<bos>long<eos>»"]);
    assert_eq!((dataset.counts().longest, dataset.outline().held_out.longest), (3, 6));
}
