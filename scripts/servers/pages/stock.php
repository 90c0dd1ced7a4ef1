<?php
require __DIR__ . '/common.php';
$port = getenv($_GET['peer'] ?? 'BACKEND');
echo json_decode(file_get_contents("http://127.0.0.1:$port/stock/" . (int) $_GET['item']))->stock;
