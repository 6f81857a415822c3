//! Turns changed objects into changed proxy configurations, and knows who holds which.
