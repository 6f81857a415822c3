//! What known workloads gain or lose by calling as someone else.

use rbacd_policy::{Decision, DryRun, Name, Profile, Request, evaluate};

use super::{
    Change, Effect, Example, KnownCallers,
    callers::{Cohort, Cohorts},
    engine::{Decided, Field, Model, Term},
    report::reason,
};

pub fn find(
    workload: &Name,
    profiles: [&Profile; 2],
    model: &mut Model<'_>,
    cohorts: &mut Cohorts<'_, '_>,
    changes: &mut Vec<Change>,
) -> Decided<()> {
    let ports = model.ports();
    for (index, port) in ports.iter().copied().enumerate() {
        for cohort in cohorts.on(&mut model.space, port)?.iter().filter(|it| it.origins[0] != it.origins[1]) {
            let (on_port, ordinary) = (model.space.having(Field::Port, port)?, model.ordinary()?);
            for (effect, moved) in moves(model, cohort)? {
                let moved = model.space.all([on_port, ordinary, moved]);
                let confirm = |request| change(workload, profiles, cohort, request).filter(|it| it.effect == effect);
                let found = model.space.example(moved, cohort.origins[1], confirm)?;
                changes.extend(found.map(|change| Change { other_ports: index + 1 == ports.len(), ..change }));
            }
        }
    }
    Ok(())
}

/// The requests that the cohort gains and loses, whatever their identity and address.
fn moves(model: &mut Model<'_>, cohort: &Cohort<'_>) -> Decided<[(Effect, Term); 2]> {
    let (mut gained, mut lost) = (Vec::new(), Vec::new());
    for level in [Decision::External, Decision::Allow].map(Decision::openness) {
        let [before, after] = [0, 1].map(|side| {
            let passing = model.deciding(side, |decision| decision.openness() >= level);
            model.space.given(passing, cohort.origins[side])
        });
        let (before, after) = (before?, after?);
        gained.push(model.space.all([after, !before]));
        lost.push(model.space.all([before, !after]));
    }
    Ok([(Effect::Gain, model.space.any(gained)), (Effect::Loss, model.space.any(lost))])
}

fn change(workload: &Name, profiles: [&Profile; 2], cohort: &Cohort<'_>, request: Request) -> Option<Change> {
    let [was, is] = [0, 1].map(|side| Request {
        principal: cohort.first.principals[side].clone(),
        source_ip: cohort.first.addresses.map_or(request.source_ip, |addresses| addresses[side]),
        ..request.clone()
    });
    let (old, new) = (evaluate(profiles[0], &was, DryRun::Ignore), evaluate(profiles[1], &is, DryRun::Ignore));
    let callers = match &cohort.names[..] {
        [name] => format!("{name}, calling as someone else,"),
        _ => "each of these known workloads, calling as someone else,".to_owned(),
    };
    (old.decision != new.decision).then(|| Change {
        workload: workload.clone(),
        effect: Effect::of(old.decision, new.decision),
        before: old.decision,
        after: new.decision,
        callers,
        known: KnownCallers::new(cohort.names.clone()),
        before_reason: reason(profiles[0], request.port, &old),
        after_reason: reason(profiles[1], request.port, &new),
        other_ports: false,
        via: None,
        request: Example(is.clone()),
        request_before: Some(Example(was.clone())),
    })
}
