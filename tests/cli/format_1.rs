//! Run folders of format 1, which every later build must resume. Never record them again.

use crate::support::{Case, exits};

/// Another processor rounds differently, so the losses are compared within a `limit`.
fn assert_resumes(name: &str, limit: f64) {
    let case = Case::new("format-1");
    let recipe = format!("{name}.toml");
    let stderr = exits(0, &mut case.rpipe(&["finetune", &recipe, "--resume"]));
    assert!(stderr.contains("resuming after step 5") && !stderr.contains("warning"), "{stderr}");
    let (found, expected) =
        (case.lines(&format!("{name}/metrics.jsonl")), case.lines(&format!("{name}.jsonl")));
    assert_eq!((found.len(), expected.len()), (9, 9));
    for (found, expected) in found.iter().zip(&expected) {
        let [loss, wanted] = [found, expected].map(|line| line["loss"].as_f64().unwrap());
        assert!((loss / wanted - 1.0).abs() < limit, "{found} should be {expected}");
        assert!(["step", "tokens", "loss_scale"].iter().all(|key| found[key] == expected[key]));
    }
}

#[test]
fn an_adapter_with_dropout() {
    assert_resumes("lora", 1e-5);
}

#[test]
fn a_tied_model_in_f16_with_a_delayed_update_and_8_bit_moments() {
    assert_resumes("full-f16", 2e-3);
}

#[test]
fn a_model_in_fp8_with_a_delayed_update() {
    assert_resumes("full-fp8", 1e-2);
}
