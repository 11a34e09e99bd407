//! The promises of `QueuePair`, `Listener` and `Handshake`, checked on every fabric.
//!
//! The verbs tests need a device: set `SDP_TEST_ADDRESS` to a local address on an RDMA port and
//! pass `--ignored`.

mod adapter;
mod allocations;
mod capabilities;
mod ending;
mod events;
mod handshake;
mod host;
mod rdma;
mod released;
mod rig;
mod sends;
mod spares;
mod withheld_room;

macro_rules! cases {
    ($fabric:expr $(, #[$attribute:meta])*;) => {};
    ($fabric:expr $(, #[$attribute:meta])*; $module:ident::$case:ident, $($rest:tt)*) => {
        #[test]
        $(#[$attribute])*
        fn $case() {
            crate::$module::$case(&$fabric);
        }
        cases!($fabric $(, #[$attribute])*; $($rest)*);
    };
}

macro_rules! queue_pair_cases {
    ($($fabric:tt)*) => {
        cases! { $($fabric)*;
            sends::every_length_arrives_whole,
            sends::both_directions_keep_their_order,
            sends::kept_messages_occupy_buffers,
            sends::control_messages_pass_a_full_receiver,
            sends::buffers_grow_in_number,
            sends::buffers_grow_in_size,
            sends::buffers_shrink_as_they_are_used,
            sends::a_failed_growth_changes_nothing,
            sends::the_acceptor_is_busy_only_if_it_says_so,
            sends::a_send_without_a_buffer_is_a_fault,
            sends::a_send_beyond_its_buffer_is_a_fault,
            allocations::sends_and_receives_do_not_allocate,
            rdma::a_gathered_send_joins_header_and_region,
            rdma::a_read_fetches_the_named_bytes,
            rdma::a_write_lands_before_the_next_send,
            rdma::tickets_complete_in_order,
            rdma::a_dead_key_reaches_nothing,
            rdma::a_key_reaches_only_its_bytes,
            rdma::a_key_works_only_in_its_direction,
            rdma::blocks_are_zeroed_and_outlive_the_queue_pair,
            rdma::costs_count_work_and_regions,
            rdma::a_read_cannot_fill_a_region_that_is_only_readable,
            rdma::a_region_serves_only_its_own_queue_pair,
            capabilities::durable_sends_survive_a_disconnect,
            capabilities::synchronous_rdma_is_complete_once_posted,
            capabilities::the_fast_path_keeps_the_order,
            capabilities::blocks_are_copied_without_slices,
            capabilities::the_released_names_still_work,
            ending::what_arrived_is_read_before_the_fault,
            ending::a_stopped_queue_pair_takes_no_work,
            ending::disconnect_kills_every_key,
            ending::dropping_an_end_tells_the_peer,
        }
    };
}

/// For the fabrics that have descriptors and addresses.
macro_rules! host_cases {
    ($($fabric:tt)*) => {
        queue_pair_cases!($($fabric)*);
        cases! { $($fabric)*;
            events::a_message_notifies_an_armed_end,
            events::a_ticket_notifies_an_armed_end,
            events::room_notifies_an_end_that_asked,
            events::a_disconnect_wakes_a_sleeper,
            events::an_explicit_notification_needs_no_arming,
            handshake::private_data_and_addresses_cross,
            handshake::a_listener_is_readable_only_for_a_connector,
            handshake::a_bound_port_is_taken,
            handshake::a_closed_port_refuses,
            handshake::a_dropped_request_is_refused,
            handshake::an_abandoned_connect_spares_the_listener,
            handshake::waiting_connectors_are_all_served,
            handshake::a_connection_outlives_its_listener,
        }
    };
}

mod sim {
    queue_pair_cases!(sdp_fabric::sim::Model::default());
}

mod unkind_sim {
    use std::time::Duration;

    use sdp_fabric::sim::Model;

    fn model() -> Model {
        let mut model = Model::default();
        (model.send_queue_depth, model.send_queue_bytes) = (3, 100_000);
        (model.jitter, model.spurious_busy) = (Duration::from_micros(20), 0.2);
        model.connector_sends_first = true;
        model
    }

    queue_pair_cases!(model());
}

mod sim_like_shm {
    use sdp_fabric::sim::Model;

    fn model() -> Model {
        let mut model = Model::default();
        (model.durable_sends, model.synchronous_rdma, model.fast_path) = (true, true, true);
        (model.explicit_notification, model.unpinned_receives) = (true, true);
        model
    }

    queue_pair_cases!(model());
}

mod shm {
    host_cases!(crate::host::Host::shm());
}

mod roce {
    host_cases!(crate::host::Host::roce(std::net::Ipv4Addr::LOCALHOST.into()));
}

mod roce_on_ipv6 {
    cases! {
        crate::host::Host::roce(std::net::Ipv6Addr::LOCALHOST.into()),
        #[ignore = "needs IPv6"];
        sends::every_length_arrives_whole,
        rdma::a_read_fetches_the_named_bytes,
        handshake::private_data_and_addresses_cross,
        handshake::a_closed_port_refuses,
    }
}

mod verbs {
    host_cases!(
        crate::host::Host::verbs(),
        #[ignore = "needs an RDMA device, with its address in SDP_TEST_ADDRESS"]
    );
}
