# Each fold holds out one kind of attack, and a share of the normal groups.
name: leave_kind_out
