//! What a pass must find, and what it leaves.

use super::{Check, Micro, Validator, Value, ensure};
use crate::{Buffer, Logits, Pass, Span, WeightKind, Work};

impl Validator {
    pub(super) fn pass(&mut self, pass: &Pass) -> Check {
        let of = (self.step, pass.micro);
        let units = &pass.units;
        self.operands(of, pass)?;
        let first = Value::Input { of, unit: units.start };
        self.unpack(pass)?;
        self.write(&pass.scratch, None);
        let is_last = self.layout.costs.ends_with_head(units);
        let is_decoding = matches!(pass.work, Work::Decode { .. });
        let has_losses = matches!(pass.work, Work::Fused { .. } | Work::Score { .. });
        ensure(is_decoding || is_last == has_losses, "only the last stage is fused")?;
        let keeps_attention =
            if is_decoding { 0..0 } else { self.layout.keeps_attention_of(units) };
        let attention_output = |unit: usize| {
            (self.layout.costs.units[unit].attention_output, Value::AttentionOutput { of, unit })
        };
        for (span, attention_output) in
            places(&pass.attention_outputs, keeps_attention.map(attention_output))?
        {
            match pass.work {
                Work::Forward { .. } => self.write(&span, Some(attention_output)),
                _ => self.expect(&span, attention_output)?,
            }
        }
        match &pass.work {
            Work::Forward { input, output } | Work::Hold { input, output } => {
                self.expect(&self.crossing(input, units.start), first)?;
                ensure(!input.overlaps(output), "a pass writes over its own input")?;
                self.write(output, None);
                self.write(
                    &self.crossing(output, units.end),
                    Some(Value::Input { of, unit: units.end }),
                );
                if matches!(pass.work, Work::Hold { .. }) {
                    return self.save(of, pass);
                }
                self.save_over(pass)
            }
            Work::Decode { input, logits, .. } => {
                self.expect(&self.crossing(input, units.start), first)?;
                self.write(input, None);
                let output = Value::Input { of, unit: units.end };
                self.write(&self.crossing(input, units.end), Some(output));
                if let Some(Logits { all, wanted }) = logits {
                    ensure(is_last, "only the last stage has logits")?;
                    self.write(all, None);
                    self.write(&all.part(0..*wanted), Some(Value::Logits(of)));
                }
                self.save_over(pass)
            }
            Work::Recompute { input } => {
                self.expect(&self.crossing(input, units.start), first)?;
                self.write(input, None);
                self.save(of, pass)
            }
            Work::Score { input, losses } => {
                self.expect(&self.crossing(input, units.start), first)?;
                self.write(input, None);
                self.write(losses, Some(Value::Losses(of)));
                self.save(of, pass)
            }
            Work::Backward { seed, output, gradients } => {
                self.expect(
                    &self.crossing(seed, units.end),
                    Value::InputGradient { of, unit: units.end },
                )?;
                self.backward(of, pass, output, gradients)
            }
            Work::Fused { input, losses, output, gradients } => {
                self.expect(&self.crossing(input, units.start), first)?;
                ensure(!input.overlaps(output), "a pass writes over its own input")?;
                self.write(input, None);
                self.write(losses, Some(Value::Losses(of)));
                self.save(of, pass)?;
                self.backward(of, pass, output, gradients)
            }
        }
    }

    /// The part of an activation that crosses into `unit`.
    fn crossing(&self, activation: &Span, unit: usize) -> Span {
        activation.clone().front(self.layout.costs.borders.crossing(activation.bytes.len(), unit))
    }

    /// Checks what every kind of pass needs.
    fn operands(&self, of: Micro, pass: &Pass) -> Check {
        let costs =
            self.layout.costs.units.get(pass.units.clone()).ok_or("there are no such units")?;
        let Buffer::Device(worker, _) = pass.batch.buffer else { return Err("no worker".into()) };
        for (kind, span, cached) in [
            (WeightKind::Frozen, &pass.cached, Some(true)),
            (WeightKind::Frozen, &pass.frozen, Some(false)),
            (WeightKind::Trained, &pass.trained, None),
        ] {
            let is_here =
                |&unit: &usize| cached.is_none_or(|it| it == self.layout.is_cached(worker, unit));
            let units = pass.units.clone().filter(is_here);
            let bytes = |chunk| self.layout.weights_extent(kind, chunk).len();
            for (chunk, span) in self.shares(units, kind, span, bytes)? {
                self.expect(&span, self.weights(kind, chunk))?;
            }
        }
        let roomy = costs.iter().all(|unit| unit.scratch <= pass.scratch.bytes.len());
        ensure(roomy && !pass.scratch.overlaps(&pass.saved), "the workspace is too small")?;
        self.expect(&pass.batch, Value::Batch(of))
    }

    /// A turn's first pass unpacks the weights, and the others must find them still there.
    fn unpack(&mut self, pass: &Pass) -> Check {
        let is_apart =
            !pass.unpacked.overlaps(&pass.saved) && !pass.unpacked.overlaps(&pass.scratch);
        ensure(is_apart, "a pass writes over its unpacked weights")?;
        let Self { step, purpose, .. } = *self;
        let is_for_gradients = pass.work.is_for_gradients();
        let each = pass.units.clone().map(|unit| {
            let value = Value::Unpacked { unit, step, purpose, is_for_gradients };
            (self.layout.costs.units[unit].unpacked, value)
        });
        for (span, value) in places(&pass.unpacked, each)? {
            if pass.is_first {
                self.write(&span, Some(value));
            } else {
                self.expect(&span, value)?;
            }
        }
        Ok(())
    }

    fn saved(&self, of: Micro, pass: &Pass) -> Result<Vec<(Span, Value)>, String> {
        let saved = |unit: usize| (self.layout.costs.units[unit].saved, Value::Saved { of, unit });
        places(&pass.saved, pass.units.clone().map(saved))
    }

    /// Each unit saves over what the one before saved.
    fn save_over(&mut self, pass: &Pass) -> Check {
        let costs = &self.layout.costs.units[pass.units.clone()];
        let roomy = costs.iter().all(|unit| unit.saved <= pass.saved.bytes.len());
        self.write(&pass.saved, None);
        ensure(roomy, "there is too little room for what a unit saves")
    }

    fn save(&mut self, of: Micro, pass: &Pass) -> Check {
        self.saved(of, pass)?.into_iter().for_each(|(span, value)| self.write(&span, Some(value)));
        Ok(())
    }

    fn backward(&mut self, of: Micro, pass: &Pass, output: &Span, gradients: &Span) -> Check {
        self.saved(of, pass)?
            .into_iter()
            .try_for_each(|(span, value)| self.expect(&span, value))?;
        self.write(&pass.saved, None);
        for (chunk, span) in self.gradients(&pass.units, gradients)? {
            let start = match self.read(&span) {
                Some(Value::Gradient { micros, .. }) => {
                    self.expect(&span, self.gradient(chunk, micros.start..pass.micro, 0))?;
                    micros.start
                }
                _ => self.expect(&span, Value::Zeros(chunk)).map(|()| pass.micro)?,
            };
            self.write(&span, Some(self.gradient(chunk, start..pass.micro + 1, 0)));
        }
        let unit = pass.units.start;
        self.write(output, None);
        self.write(&self.crossing(output, unit), Some(Value::InputGradient { of, unit }));
        Ok(())
    }
}

/// The place in `span` of each value that has any bytes.
fn places(
    span: &Span,
    values: impl Iterator<Item = (usize, Value)>,
) -> Result<Vec<(Span, Value)>, String> {
    let mut places = Vec::new();
    let mut end = 0;
    for (bytes, value) in values.filter(|(bytes, _)| *bytes > 0) {
        places.push((span.part(end..end + bytes), value));
        end += bytes;
    }
    ensure(end == span.bytes.len(), "a span's size is not that of what its units save")?;
    Ok(places)
}
