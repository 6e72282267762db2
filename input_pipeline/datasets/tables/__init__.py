"""What the formats with columns share: choosing the columns, numbering the labels, and storing the rows."""
