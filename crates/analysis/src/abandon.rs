//! Ends an analysis once nobody waits for its answer.

use std::{cell::RefCell, sync::Weak};

thread_local! {
    static WAITER: RefCell<Option<Weak<()>>> = const { RefCell::new(None) };
}

/// Runs `work` on this thread. Once `waiter` is gone, the analyses in it stop short, so there is no result.
pub fn while_awaited<T>(waiter: Weak<()>, work: impl FnOnce() -> T) -> Option<T> {
    WAITER.set(Some(waiter));
    let result = work();
    WAITER.take().and_then(|waiter| waiter.upgrade()).map(|_| result)
}

/// For a loop that may take long. What it has found by then must not be kept.
pub fn is_abandoned() -> bool {
    WAITER.with_borrow(|waiter| waiter.as_ref().is_some_and(|waiter| waiter.strong_count() == 0))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rbacd_policy::{Catalog, Labels, Name, Workload};

    use super::*;
    use crate::diff::{DEFAULT_BUDGET, Query, who_can};

    #[test]
    fn a_search_stops_once_its_waiter_is_gone_and_the_next_is_not_affected() {
        let (catalog, workload) = (Catalog::new(""), Workload::described(Name::new("shop", "web"), Labels::new()));
        let finishes = || who_can(&catalog, &workload, &Query::default(), DEFAULT_BUDGET).is_ok();
        let waiter = Arc::new(());
        assert_eq!(while_awaited(Arc::downgrade(&waiter), finishes), Some(true));
        let result = while_awaited(Arc::downgrade(&waiter), || {
            drop(waiter);
            assert!(!finishes());
        });
        assert_eq!(result, None);
        assert!(finishes());
    }
}
