order:
  - users
  - table: orders
    guarded_by: users
  - table: seats
    key: [id]
