//! The objective that a recipe names.

use rpipe_recipes::Objective;

use super::objective::TrainingObjective;
use super::{dpo, grpo, kto, sft};
use crate::job::Job;
use crate::rewards::Rewards;

pub(crate) fn of<'a>(job: &'a Job, rewards: &'a mut Rewards) -> Box<dyn TrainingObjective + 'a> {
    match job.recipe().0.train.objective {
        Objective::Sft => Box::new(sft::Sft { job }),
        Objective::Dpo => Box::new(dpo::Dpo { job }),
        Objective::Kto => Box::new(kto::Kto::new(job)),
        Objective::Grpo => Box::new(grpo::Grpo { job, rewards }),
    }
}
