class AddIndex < ActiveRecord::Migration[6.1]
  disable_ddl_transaction!

  def change
    add_index :seats, :price_id, name: "seats_by_price", algorithm: :concurrently
  end
end
