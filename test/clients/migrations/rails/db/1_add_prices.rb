class AddPrices < ActiveRecord::Migration[6.1]
  def change
    create_table(:prices) { |t| t.integer :cents, index: true }
    add_reference :seats, :price, foreign_key: true, index: false
  end
end
