//! Holds large filters in a fixed amount of memory.
//!
//! Workloads that have a large policy in common get filters that differ only here and there. So filters are cut into
//! pieces at points that their content decides, and equal pieces are held once. If that is not enough, the oldest
//! filters go, and are compiled again when a proxy needs them.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    sync::{Arc, Weak},
};

use fastcdc::v2020::FastCDC;
use parking_lot::Mutex;
use prost::bytes::Bytes;
use rbacd_xds::Resource;

const CAPACITY: usize = 128 << 20;
const SHORTEST_PIECE: u32 = 1 << 10;
const USUAL_PIECE: u32 = 4 << 10;
const LONGEST_PIECE: u32 = 16 << 10;

type Piece = Arc<[u8]>;

pub(crate) struct Shelf {
    capacity: usize,
    stock: Mutex<Stock>,
}

#[derive(Default)]
struct Stock {
    /// The oldest first.
    bodies: VecDeque<Arc<Vec<Piece>>>,
    /// How often `bodies` have each piece.
    uses: HashMap<Piece, usize>,
    bytes: usize,
    sweep_at: usize,
}

/// Where some bytes are, for as long as the shelf has room for them.
#[derive(Default)]
pub(crate) struct Place(Mutex<Weak<Vec<Piece>>>);

impl Default for Shelf {
    fn default() -> Self {
        Self { capacity: CAPACITY, stock: Mutex::default() }
    }
}

impl Shelf {
    /// `resource` with its body on the shelf. `remake` must give the same resource.
    pub fn hold(
        self: &Arc<Self>,
        resource: Resource,
        remake: impl Fn() -> Resource + Send + Sync + 'static,
    ) -> Resource {
        if resource.body.len() <= SHORTEST_PIECE as usize {
            return resource;
        }
        let (shelf, place) = (self.clone(), Place(Mutex::new(self.put(&resource.body))));
        resource.with_body_from(move || shelf.get(&place, || remake().body.clone()))
    }

    pub fn get(&self, place: &Place, make: impl FnOnce() -> Bytes) -> Bytes {
        let mut place = place.0.lock();
        if let Some(pieces) = place.upgrade() {
            drop(place);
            return pieces.concat().into();
        }
        let body = make();
        *place = self.put(&body);
        body
    }

    fn put(&self, body: &[u8]) -> Weak<Vec<Piece>> {
        let cuts = FastCDC::new(body, SHORTEST_PIECE, USUAL_PIECE, LONGEST_PIECE);
        // One piece at a time, so that a long body holds up no other.
        let pieces: Vec<Piece> = cuts.map(|cut| self.stock.lock().take(&body[cut.offset..][..cut.length])).collect();
        let (pieces, mut stock) = (Arc::new(pieces), self.stock.lock());
        stock.make_room(self.capacity);
        stock.bodies.push_back(pieces.clone());
        Arc::downgrade(&pieces)
    }
}

impl Stock {
    fn take(&mut self, bytes: &[u8]) -> Piece {
        let entry = self.uses.entry(bytes.into());
        let piece = entry.key().clone();
        let uses = entry.or_insert_with(|| {
            self.bytes += bytes.len();
            0
        });
        *uses += 1;
        self.bytes += size_of::<Piece>();
        piece
    }

    fn release(&mut self, pieces: &[Piece]) {
        for piece in pieces {
            let Entry::Occupied(mut uses) = self.uses.entry(piece.clone()) else { continue };
            *uses.get_mut() -= 1;
            self.bytes -= size_of::<Piece>();
            if *uses.get() == 0 {
                uses.remove();
                self.bytes -= piece.len();
            }
        }
    }

    fn make_room(&mut self, capacity: usize) {
        if self.bytes > self.sweep_at.min(capacity) {
            for body in std::mem::take(&mut self.bodies) {
                if Arc::weak_count(&body) > 0 { self.bodies.push_back(body) } else { self.release(&body) }
            }
            self.sweep_at = 2 * self.bytes;
        }
        while self.bytes > capacity
            && let Some(oldest) = self.bodies.pop_front()
        {
            self.release(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use rand::prelude::*;

    use super::*;

    const SIZE: usize = 200 << 10;

    fn noise(seed: u64) -> Vec<u8> {
        let mut bytes = vec![0; SIZE];
        StdRng::seed_from_u64(seed).fill_bytes(&mut bytes);
        bytes
    }

    #[test]
    fn what_filters_have_in_common_is_held_once_and_only_while_they_are_in_use() {
        let (shelf, common) = (Arc::new(Shelf::default()), noise(0));
        let body = |app: usize| [&vec![b'x'; app], &common[..SIZE / 2], &[app as u8], &common[SIZE / 2..]].concat();
        let hold = |body: Vec<u8>| shelf.hold(Resource::new("filter", body), || panic!("it was compiled again"));
        let held: Vec<Resource> = (0..20).map(|app| hold(body(app))).collect();
        assert!(shelf.stock.lock().bytes < 4 * SIZE);
        for (app, resource) in held.into_iter().enumerate() {
            assert!(resource.whole() == Resource::new("filter", body(app)));
        }
        (1..20).for_each(|seed| drop(hold(noise(seed))));
        assert!(shelf.stock.lock().bytes < 8 * SIZE);
    }

    #[test]
    fn filters_that_do_not_fit_are_compiled_again() {
        static REMADE: AtomicUsize = AtomicUsize::new(0);
        let shelf = Arc::new(Shelf { capacity: 3 * SIZE, ..Shelf::default() });
        let make = |seed| Resource::new("filter", noise(seed));
        let hold = |seed| {
            shelf.hold(make(seed), move || {
                REMADE.fetch_add(1, Ordering::Relaxed);
                make(seed)
            })
        };
        let held: Vec<Resource> = (0..8).map(hold).collect();
        for (seed, remade) in [(7, 0), (0, 1), (0, 1), (1, 2)] {
            assert!(held[seed].whole() == make(seed as u64));
            assert_eq!(REMADE.load(Ordering::Relaxed), remade);
            assert!(shelf.stock.lock().bytes <= 3 * SIZE);
        }
    }
}
