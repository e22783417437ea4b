//! The CapacityScheduler's capacities, as weights and minimums.
//!
//! Among siblings, Hadoop first gives out the absolute amounts, then the percentages of what those
//! leave, and then divides the rest by weight.

use anyhow::{Context, Result, bail};

use super::super::amount::{MEMORY, VCORES};
use super::super::plan::{Bounds, MOST_WEIGHT};
use super::super::{Pool, Portion};
use super::from_fair::resources;
use crate::units::rounded;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Part {
    /// In the units of an `Amount`.
    Absolute(u64),
    Percent(f64),
    Weight(f64),
}

/// One queue's capacity, for each resource that it names.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capacity([Option<Part>; 3]);

fn quantity(text: &str) -> Result<f64> {
    let number = text.trim().parse().ok();
    let number = number.filter(|number: &f64| number.is_finite() && *number >= 0.0);
    number.with_context(|| format!("{text:?} is not a number of 0 or more"))
}

impl Capacity {
    /// What a queue that is made on the fly has unless its template says otherwise.
    pub const ONE_WEIGHT: Self = Self([Some(Part::Weight(1.0)); 3]);

    /// From `50`, `2w` or `[memory=4096, vcores=25%, yarn.io/gpu=1w]`. Other resources go to `unknown`.
    pub fn parse(text: &str, unknown: &mut Vec<String>) -> Result<Self> {
        let Some(list) = text.strip_prefix('[').and_then(|it| it.strip_suffix(']')) else {
            let part = match text.strip_suffix('w') {
                Some(weight) => Part::Weight(quantity(weight)?),
                None => Part::Percent(quantity(text.trim_end_matches('%'))?),
            };
            return Ok(Self([Some(part); 3]));
        };
        let mut parts = [None; 3];
        for entry in list.split(',').map(str::trim).filter(|it| !it.is_empty()) {
            let weight = entry.strip_suffix('w').and_then(|it| it.split_once('='));
            let weight = weight.map(|(_, weight)| quantity(weight)).transpose()?;
            let bounds = resources(entry.trim_end_matches('w'), unknown)?;
            for (part, bound) in parts.iter_mut().zip(bounds) {
                *part = match (bound, weight) {
                    (None, _) => *part,
                    (_, Some(weight)) => Some(Part::Weight(weight)),
                    (Some(Portion::Fixed(amount)), _) => Some(Part::Absolute(amount)),
                    (Some(Portion::Percent(percent)), _) => Some(Part::Percent(percent)),
                };
            }
        }
        Ok(Self(parts))
    }

    /// As a maximum. Its percentages are of `above`, which is the parent's.
    pub fn as_maximums(self, above: Bounds) -> Result<Bounds> {
        let mut bounds = [None; 3];
        for ((bound, part), above) in bounds.iter_mut().zip(self.0).zip(above) {
            *bound = match (part, above) {
                (Some(Part::Weight(_)), _) => bail!("a maximum cannot be a weight"),
                (Some(Part::Absolute(amount)), _) => Some(Portion::Fixed(amount)),
                (None | Some(Part::Percent(100.0..)), _) => None,
                (Some(Part::Percent(own)), None) => Some(Portion::Percent(own)),
                (Some(Part::Percent(own)), Some(Portion::Percent(above))) => {
                    Some(Portion::Percent(rounded(own * above / 100.0, 9)))
                }
                (Some(Part::Percent(own)), Some(Portion::Fixed(above))) => {
                    Some(Portion::Fixed(Portion::Percent(own).of(above)))
                }
            };
        }
        Ok(bounds)
    }
}

/// How the capacities of one parent's children compare, for one resource.
struct Scale {
    resource: usize,
    /// Our weight for each of Hadoop's.
    per_weight: f64,
    /// Whether there are only absolute amounts, which then also divide what they leave.
    is_absolute: bool,
}

impl Scale {
    fn new(siblings: &[Capacity], resource: usize) -> Self {
        let (mut percent, mut weight) = (0.0, 0.0);
        for sibling in siblings {
            match sibling.0[resource] {
                Some(Part::Percent(own)) => percent += own,
                Some(Part::Weight(own)) => weight += own,
                _ => {}
            }
        }
        let left = (100.0 - percent).max(0.0);
        Self {
            resource,
            per_weight: match (percent > 0.0, weight > 0.0) {
                (true, true) => left / weight,
                (true, false) => left,
                (false, _) => 1.0,
            },
            is_absolute: percent + weight == 0.0,
        }
    }

    fn weight(&self, capacity: Capacity) -> f64 {
        match capacity.0[self.resource] {
            Some(Part::Percent(percent)) => percent,
            Some(Part::Weight(weight)) => weight * self.per_weight,
            Some(Part::Absolute(amount)) if self.is_absolute => amount as f64 / f64::from(1 << 30),
            _ => 0.0,
        }
    }
}

/// The capacities of one parent's declared children.
pub struct Siblings<'a>(pub &'a [Capacity]);

impl Siblings<'_> {
    fn fractions(&self, resource: usize) -> Vec<f64> {
        let scale = Scale::new(self.0, resource);
        let sum: f64 = self.0.iter().map(|it| scale.weight(*it)).sum();
        let fraction = |it: &Capacity| scale.weight(*it) / sum.max(f64::MIN_POSITIVE);
        Vec::from_iter(self.0.iter().map(fraction))
    }

    /// A pool has one weight, which follows memory. Says whether that divides vcores as the file does.
    pub fn agree(&self) -> bool {
        let [memory, vcores] = [MEMORY, VCORES].map(|it| self.fractions(it));
        vcores.iter().all(|it| *it == 0.0)
            || memory.iter().zip(vcores).all(|(a, b)| (a - b).abs() < 1e-3)
    }

    /// What gives a pool among these the weight and the minimums of its capacity.
    pub fn giver(&self) -> impl Fn(Capacity, &mut Pool) + use<> {
        let scale = Scale::new(self.0, MEMORY);
        // Siblings that all have nothing are equals.
        let are_equal = !self.0.is_empty() && self.0.iter().all(|it| scale.weight(*it) == 0.0);
        move |capacity, pool| {
            let weight = scale.weight(capacity);
            pool.weight = match weight > 0.0 {
                true => Some(weight.clamp(1.0 / MOST_WEIGHT, MOST_WEIGHT)),
                false => (!are_equal).then_some(0.0),
            };
            pool.set_minimums(capacity.0.map(|part| match part? {
                Part::Absolute(amount) => Some(Portion::Fixed(amount)),
                _ => None,
            }));
            pool.lower_minimums();
        }
    }
}
